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
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

const (
	chatRoute       = "/v1/chat/completions"
	completionRoute = "/v1/completions"
)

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

// answer runs one line. An error means that the line is not at fault, and that
// the run cannot go on.
func answer(ctx context.Context, handler http.Handler, l line, seed *int64) (result, error) {
	req, err := parse(l)
	r := result{ID: l.id(), CustomID: req.CustomID}
	r.Response.RequestID = "req_" + l.digest
	if err != nil {
		r.Response.StatusCode = http.StatusBadRequest
		r.Error = &apiError{Message: fmt.Sprintf("line %d: %v", l.number, err), Type: "BadRequestError", Code: http.StatusBadRequest}
		return r, ctx.Err()
	}

	if seed != nil {
		req.Body = seeded(req.Body, *seed, l.digest)
	}
	call, err := http.NewRequestWithContext(ctx, http.MethodPost, req.URL, bytes.NewReader(req.Body))
	if err != nil {
		return r, err
	}
	call.Header.Set("Content-Type", "application/json")
	reply := recorder{header: http.Header{}, status: http.StatusOK}
	handler.ServeHTTP(&reply, call)
	if err := ctx.Err(); err != nil {
		return r, err
	}
	r.Response.StatusCode = reply.status
	if reply.status == http.StatusOK {
		r.Response.Body = reply.body.Bytes()
		return r, nil
	}
	r.Error = reply.apiError()
	if reply.status == http.StatusServiceUnavailable || reply.status == http.StatusTooManyRequests {
		return r, errors.New(r.Error.Message)
	}
	return r, nil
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
	case req.URL != chatRoute && req.URL != completionRoute:
		return req, fmt.Errorf("url is %q, but must be %s or %s", req.URL, chatRoute, completionRoute)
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
