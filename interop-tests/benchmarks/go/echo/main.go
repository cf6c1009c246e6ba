// An A2A 1.0 server that answers each message with a completed task whose artifact repeats it.
package main

import (
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"os"
	"sync/atomic"
)

const card = `{"name":"echo","description":"Repeats the message.","version":"1",
"supportedInterfaces":[{"url":"http://127.0.0.1:%s/","protocolBinding":"JSONRPC","protocolVersion":"1.0"}],
"capabilities":{},"defaultInputModes":["text/plain"],"defaultOutputModes":["text/plain"],
"skills":[{"id":"echo","name":"echo","description":"Repeats the message.","tags":["echo"]}]}`

const answer = `{"jsonrpc":"2.0","id":%s,"result":{"task":{"id":"%d","contextId":%s,
"status":{"state":"TASK_STATE_COMPLETED"},"artifacts":[{"artifactId":"echo","parts":%s}]}}}`

type call struct {
	ID     json.RawMessage
	Params struct {
		Message struct{ ContextID, Parts json.RawMessage }
	}
}

func main() {
	port := os.Getenv("PORT")
	var tasks atomic.Int64
	log.Fatal(http.ListenAndServe("127.0.0.1:"+port, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		var asked call
		if r.Method == http.MethodGet {
			fmt.Fprintf(w, card, port)
		} else if err := json.NewDecoder(r.Body).Decode(&asked); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
		} else {
			fmt.Fprintf(w, answer, asked.ID, tasks.Add(1), asked.Params.Message.ContextID, asked.Params.Message.Parts)
		}
	})))
}
