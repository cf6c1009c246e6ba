// Sends tasks to a port on loopback at a fixed rate, however they are answered, and checks every reply.
//
//	pace PORT RATE SECONDS < request
//
// The input is a whole HTTP request, in which each run of 24 `#` becomes a new text. A reply must be a completed task
// that repeats that text, or 429 or 503 with Retry-After. It prints how long the sending took and the latencies of
// each kind of reply, in seconds.
package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"strconv"
	"sync"
	"time"
)

// With so many unanswered it falls behind its rate, which shows in the time that it prints.
const mostConnections = 4096

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func outcome(reply *http.Response, text []byte) string {
	body := must(io.ReadAll(reply.Body))
	seconds, _ := strconv.Atoi(reply.Header.Get("Retry-After"))
	if (reply.StatusCode == 429 || reply.StatusCode == 503) && seconds > 0 {
		return "refused"
	}
	var answer struct {
		Result struct {
			Task struct {
				Status    struct{ State string }
				Artifacts json.RawMessage
			}
		}
	}
	task := &answer.Result.Task
	if json.Unmarshal(body, &answer) != nil || task.Status.State != "TASK_STATE_COMPLETED" ||
		!bytes.Contains(task.Artifacts, text) {
		log.Fatalf("a wrong reply to %s: %s %v %s", text, reply.Status, reply.Header, body)
	}
	return "served"
}

func main() {
	flag.Parse()
	request, blank := must(io.ReadAll(os.Stdin)), bytes.Repeat([]byte("#"), 24)
	rate, seconds := must(strconv.ParseFloat(flag.Arg(1), 64)), must(strconv.ParseFloat(flag.Arg(2), 64))
	latencies, due, start := map[string][]float64{"served": {}, "refused": {}}, make(chan int), time.Now()
	var lock sync.Mutex
	var senders sync.WaitGroup
	send := func(number int) {
		defer senders.Done()
		connection := must(net.Dial("tcp", "127.0.0.1:"+flag.Arg(0)))
		must(0, connection.SetDeadline(start.Add(time.Duration(seconds+60)*time.Second)))
		replies := bufio.NewReader(connection)
		for more := true; more; number, more = <-due {
			text, sent := fmt.Appendf(nil, "%016x%08x", start.UnixNano(), number), time.Now()
			must(connection.Write(bytes.ReplaceAll(request, blank, text)))
			kind := outcome(must(http.ReadResponse(replies, nil)), text)
			lock.Lock()
			latencies[kind] = append(latencies[kind], time.Since(sent).Seconds())
			lock.Unlock()
		}
	}
	for number, connections := 0, 0; number < int(rate*seconds); number++ {
		time.Sleep(time.Until(start.Add(time.Duration(float64(number) / rate * float64(time.Second)))))
		select {
		case due <- number:
		default:
			if connections++; connections > mostConnections {
				due <- number
			} else {
				senders.Add(1)
				go send(number)
			}
		}
	}
	took := time.Since(start).Seconds()
	close(due)
	senders.Wait()
	must(0, json.NewEncoder(os.Stdout).Encode([]any{took, latencies["served"], latencies["refused"]}))
}
