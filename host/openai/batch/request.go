package batch

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

const idPrefix = "batch_req_"

// routes lists the paths that a line may name.
func routes() []string {
	return []string{"/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/score", "/score", "/v1/rerank", "/v2/rerank", "/rerank"}
}

// request is a line of the input.
type request struct {
	CustomID json.RawMessage `json:"custom_id"`
	Method   string          `json:"method"`
	URL      string          `json:"url"`
	Body     json.RawMessage `json:"body"`
}

// result is a line of the output. Resuming relies on ID being first.
type result struct {
	ID       string          `json:"id"`
	CustomID json.RawMessage `json:"custom_id"`
	Response struct {
		StatusCode int             `json:"status_code"`
		RequestID  string          `json:"request_id"`
		Body       json.RawMessage `json:"body"`
	} `json:"response"`
	Error *apiError `json:"error"`
	// Settings is Belay's addition to the format; see [Options.Settings].
	Settings map[string]string `json:"settings,omitempty"`
}

type apiError struct {
	Message string `json:"message"`
	Type    string `json:"type"`
	Param   any    `json:"param"`
	Code    any    `json:"code"`
}

func (r result) failed() bool { return r.Error != nil }

func (r result) encode() ([]byte, error) {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(r)
	return text.Bytes(), err
}

// call is a line of the input, parsed.
type call struct {
	request
	// number and digest are the line's.
	number int
	digest string
	// err says why the line cannot be sent.
	err     error
	samples int
}

func newCall(l line) call {
	c := call{number: l.number, digest: l.digest, samples: 1}
	if c.request, c.err = parse(l); c.err == nil {
		c.samples = countSamples(c.Body)
	}
	return c
}

// countSamples returns how many samples a body asks for, and at least 1. It need
// not be right for a body that the API refuses.
func countSamples(body json.RawMessage) int {
	const most = 1 << 15 // for each factor, so that sums cannot overflow
	n, prompts := int64(1), int64(1)
	gjson.ParseBytes(body).ForEach(func(name, value gjson.Result) bool {
		switch name.Str {
		case "n":
			n = value.Int()
		case "prompt", "input", "documents", "items", "text_2", "data_2":
			if value.IsArray() && value.Get("0").Type != gjson.Number {
				prompts = max(prompts, value.Get("#").Int())
			}
		}
		return true
	})
	return int(min(max(n, 1), most) * min(max(prompts, 1), most))
}

// errBusy means that the handler has no room for a request at present.
var errBusy = errors.New("the engine is busy")

// caller sends a job's requests to its handler.
type caller struct {
	handler  http.Handler
	seed     *int64
	settings map[string]string
}

// answer runs one line. An error means that the line is not at fault and has no
// answer yet. Unless it is errBusy, the run cannot go on.
func (c caller) answer(ctx context.Context, req call) (result, error) {
	r := result{ID: idPrefix + req.digest, CustomID: req.CustomID, Settings: c.settings}
	r.Response.RequestID = "req_" + req.digest
	if req.err != nil {
		r.Response.StatusCode = http.StatusBadRequest
		r.Error = &apiError{Message: fmt.Sprintf("line %d: %v", req.number, req.err), Type: "BadRequestError", Code: http.StatusBadRequest}
		return r, ctx.Err()
	}

	if c.seed != nil {
		req.Body = seeded(req.Body, *c.seed, req.digest)
	}
	reply, err := serve(ctx, c.handler, http.MethodPost, req.URL, req.Body)
	if err != nil {
		return r, err
	}
	switch r.Response.StatusCode = reply.status; reply.status {
	case http.StatusOK:
		r.Response.Body = reply.body.Bytes()
	case http.StatusTooManyRequests:
		return r, fmt.Errorf("%w: %s", errBusy, reply.apiError().Message)
	case http.StatusServiceUnavailable:
		return r, errors.New(reply.apiError().Message)
	default:
		r.Error = reply.apiError()
	}
	return r, nil
}

// serve calls the handler within the process.
func serve(ctx context.Context, handler http.Handler, method, route string, body []byte) (*recorder, error) {
	req, err := http.NewRequestWithContext(ctx, method, route, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Content-Type", "application/json")
	reply := &recorder{header: http.Header{}, status: http.StatusOK}
	handler.ServeHTTP(reply, req)
	return reply, ctx.Err()
}

// seeded returns a request's body with a seed, unless it has its own. The
// engine's seeds would not do: they go by order of arrival, which varies.
func seeded(body json.RawMessage, seed int64, digest string) json.RawMessage {
	if own := gjson.GetBytes(body, "seed"); own.Type != gjson.Null && own.Num != -1 {
		return body
	}
	sum := sha256.Sum256(fmt.Appendln(nil, seed, digest))
	members, comma := bytes.TrimSpace(body[1:len(body)-1]), ","
	if len(members) == 0 {
		comma = ""
	}
	// Of two members with one name, the API reads the last.
	return fmt.Appendf(nil, `{%s%s"seed":%d}`, members, comma, binary.BigEndian.Uint64(sum[:])>>1)
}

// parse returns as much of the request as it could read, even with an error.
func parse(l line) (req request, err error) {
	if l.endsEarly() {
		return req, errCarriageReturns
	}
	if l.tooLong {
		return req, fmt.Errorf("longer than %d MiB", maxLineBytes>>20)
	}
	err = json.Unmarshal(l.text, &req)
	var wrongType *json.UnmarshalTypeError
	var options struct {
		Stream bool `json:"stream"`
	}
	switch {
	case !utf8.Valid(l.text):
		req.CustomID = bytes.ToValidUTF8(req.CustomID, []byte("\uFFFD"))
		return req, errors.New("not UTF-8 text; save the file as UTF-8")
	case errors.As(err, &wrongType) && wrongType.Field != "":
		return req, fmt.Errorf("%s must be a string", wrongType.Field)
	case wrongType != nil:
		return req, errors.New("not a JSON object; the file must have one request on each line")
	case err != nil:
		// The fault is usually further on, as with Python's NaN.
		if id := []byte(gjson.GetBytes(l.text, "custom_id").Raw); json.Valid(id) {
			req.CustomID = id
		}
		return req, fmt.Errorf("not valid JSON (%w); the file must have one request on each line", err)
	case req.Method != "" && !strings.EqualFold(req.Method, http.MethodPost):
		return req, fmt.Errorf("method is %q, but must be POST", req.Method)
	case !slices.Contains(routes(), req.URL):
		return req, fmt.Errorf("url is %q, but must be one of %s", req.URL, strings.Join(routes(), ", "))
	case !bytes.HasPrefix(req.Body, []byte("{")):
		return req, errors.New("body must be a JSON object")
	case json.Unmarshal(req.Body, &options) != nil || options.Stream:
		return req, errors.New("stream must be false in a batch")
	}
	return req, nil
}

// recorder is the [http.ResponseWriter] of a call within the process.
type recorder struct {
	header http.Header
	status int
	body   bytes.Buffer
}

func (r *recorder) Header() http.Header         { return r.header }
func (r *recorder) WriteHeader(status int)      { r.status = status }
func (r *recorder) Write(p []byte) (int, error) { return r.body.Write(p) }

func (r *recorder) apiError() *apiError {
	var body struct {
		Error *apiError `json:"error"`
	}
	if json.Unmarshal(r.body.Bytes(), &body) != nil || body.Error == nil {
		return &apiError{Message: strings.TrimSpace(r.body.String()), Type: http.StatusText(r.status), Code: r.status}
	}
	return body.Error
}
