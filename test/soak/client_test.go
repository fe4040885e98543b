package soak

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"time"
)

// call is a seeded request. The CPU plugin gives it the same answer whatever
// else runs, and across a restart.
type call struct {
	route  string
	body   []byte
	stream bool
}

// calls returns a mix of routes, lengths, sample counts and constraints, with
// shared prefixes.
func calls() []call {
	var list []call
	for i := range 24 {
		c := call{route: "/v1/completions", stream: i%3 > 0}
		text := strings.Repeat("a rope ", 1+i%5) + fmt.Sprint(i)
		body := map[string]any{"seed": i, "n": 1 + i%7/6, "max_tokens": 2 + i%9, "ignore_eos": true, "stream": c.stream}
		switch i % 11 {
		case 4:
			body["max_tokens"] = 80 // It outgrows the blocks that its admission reserves.
		case 7:
			body["structured_outputs"] = map[string]string{"regex": "[a-z ]{6,12}"}
		}
		if i%2 == 0 {
			body["prompt"] = text
		} else {
			c.route, body["messages"] = "/v1/chat/completions", []any{map[string]string{"role": "user", "content": text}}
		}
		c.body, _ = json.Marshal(body)
		list = append(list, c)
	}
	return list
}

// answer holds each sample's text and finish reason.
type answer [2]string

type client struct {
	http *http.Client
	url  string
}

func (c client) post(ctx context.Context, call call) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, c.url+call.route, bytes.NewReader(call.body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	return c.http.Do(request)
}

func (c client) ask(ctx context.Context, call call) (a answer, err error) {
	reply, err := c.post(ctx, call)
	if err != nil {
		return a, err
	}
	body, err := io.ReadAll(reply.Body)
	if err = errors.Join(err, reply.Body.Close()); err != nil {
		return a, err
	}
	events, ended := strings.CutSuffix(string(body), "\n\ndata: [DONE]\n\n")
	if reply.StatusCode != http.StatusOK || ended != call.stream {
		return a, fmt.Errorf("%s: %s", reply.Status, body)
	}
	for event := range strings.SplitSeq(events, "\n\n") {
		var piece struct {
			Choices []struct {
				Index          int
				Text           string
				Message, Delta struct{ Content string }
				FinishReason   string `json:"finish_reason"`
			}
		}
		if json.Unmarshal([]byte(strings.TrimPrefix(event, "data: ")), &piece) != nil || len(piece.Choices) == 0 {
			return a, fmt.Errorf("unexpected event %s", event)
		}
		for _, choice := range piece.Choices {
			a[choice.Index] += choice.Text + choice.Message.Content + choice.Delta.Content + choice.FinishReason
		}
	}
	return a, nil
}

// leave asks for a long answer and hangs up: at its first byte, or soon after asking.
func (c client) leave(ctx context.Context) error {
	stream := rand.N(2) == 0
	if !stream {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, rand.N(100*time.Millisecond))
		defer cancel()
	}
	body := fmt.Appendf(nil, `{"prompt":"a rope","n":2,"max_tokens":200,"ignore_eos":true,"stream":%t}`, stream)
	reply, err := c.post(ctx, call{route: "/v1/completions", body: body})
	if err != nil {
		if !stream && errors.Is(err, context.DeadlineExceeded) {
			return nil
		}
		return err
	}
	if reply.StatusCode != http.StatusOK {
		err = errors.New(reply.Status)
	} else if stream {
		_, err = reply.Body.Read(make([]byte, 1))
	}
	return errors.Join(err, reply.Body.Close())
}
