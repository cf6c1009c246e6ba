// Sends prepared requests to a port on loopback, each once, and checks every reply.
//
//	load PORT CONNECTIONS SECONDS < requests
//
// Each line of the input is a JSON array of a whole HTTP request and the text that its task must repeat.
// It stops when they or the seconds run out, and prints the time taken and each latency, in seconds.
package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"flag"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// The history repeats the text too, so it must be found in an artifact.
func echoes(body []byte, text string) bool {
	var reply struct {
		Result struct {
			Task struct {
				Status    struct{ State string }
				Artifacts json.RawMessage
			}
		}
	}
	task := &reply.Result.Task
	return json.Unmarshal(body, &reply) == nil && task.Status.State == "TASK_STATE_COMPLETED" &&
		bytes.Contains(task.Artifacts, []byte(strconv.Quote(text)))
}

func main() {
	flag.Parse()
	var requests [][2]string
	for input := json.NewDecoder(os.Stdin); input.More(); {
		var request [2]string
		must(0, input.Decode(&request))
		requests = append(requests, request)
	}
	connections, limit := must(strconv.Atoi(flag.Arg(1))), must(time.ParseDuration(flag.Arg(2)+"s"))
	latencies, start := make([]float64, len(requests)), time.Now()
	var taken, answered atomic.Int64
	var senders sync.WaitGroup
	for i := 0; i < connections; i++ {
		senders.Add(1)
		go func() {
			defer senders.Done()
			connection := must(net.Dial("tcp", "127.0.0.1:"+flag.Arg(0)))
			must(0, connection.SetDeadline(start.Add(limit+time.Minute)))
			replies := bufio.NewReader(connection)
			for at := taken.Add(1); int(at) <= len(requests) && time.Since(start) < limit; at = taken.Add(1) {
				request, sent := requests[at-1], time.Now()
				must(io.WriteString(connection, request[0]))
				body := must(io.ReadAll(must(http.ReadResponse(replies, nil)).Body))
				latencies[answered.Add(1)-1] = time.Since(sent).Seconds()
				if !echoes(body, request[1]) {
					log.Fatalf("a wrong reply to %q: %s", request[1], body)
				}
			}
		}()
	}
	senders.Wait()
	must(0, json.NewEncoder(os.Stdout).Encode([]any{time.Since(start).Seconds(), latencies[:answered.Load()]}))
}
