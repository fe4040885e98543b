package hub

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const (
	maxAttempts  = 4
	maxRedirects = 10
	// maxRetryAfter is the length of the hub's rate-limit window.
	maxRetryAfter = 5 * time.Minute
	maxListing    = 8 << 20
)

type timing struct {
	check   time.Duration // for the revision check, when the cache can serve instead
	stall   time.Duration // without a byte from the hub
	backoff time.Duration // before the first retry; it doubles
}

func defaultTiming() timing {
	return timing{check: 3 * time.Second, stall: 30 * time.Second, backoff: 500 * time.Millisecond}
}

// hashPattern matches a git blob's SHA-1 or an LFS object's SHA-256.
var hashPattern = regexp.MustCompile(`^([0-9a-f]{40}|[0-9a-f]{64})$`)

// remoteFile is what the hub says about a file.
type remoteFile struct {
	name, commit, hash string
	size               int64 // negative if unknown
}

// statusError is an HTTP answer of 400 or above.
type statusError struct {
	status     int
	code       string // the hub's X-Error-Code, which mirrors may leave out
	retryAfter time.Duration
}

func (e *statusError) Error() string {
	return fmt.Sprintf("HTTP %d %s", e.status, http.StatusText(e.status))
}

func (e *statusError) Unwrap() error {
	if e.status >= 500 || e.status == http.StatusTooManyRequests || e.status == http.StatusRequestTimeout {
		return ErrUnavailable
	}
	return nil
}

func hasStatus(err error, status int) bool {
	answer, ok := errors.AsType[*statusError](err)
	return ok && answer.status == status
}

// networkError is a failure to reach the hub or to read its answer.
type networkError struct{ cause error }

func (e networkError) Error() string { return e.cause.Error() }
func (e networkError) Unwrap() error { return ErrUnavailable }

// authTransport adds the token to requests for the endpoint alone. A header set
// on the request would follow a redirect to another port or a subdomain.
type authTransport struct {
	base     http.RoundTripper
	endpoint *url.URL
	token    string
	hub      Hub
}

func (t authTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	if t.token != "" && req.URL.Scheme == t.endpoint.Scheme && req.URL.Host == t.endpoint.Host {
		req = req.Clone(req.Context())
		req.Header.Set("Authorization", "Bearer "+t.token)
		if t.hub == ModelScope { // Its client sends the token in both forms.
			req.Header.Set("Cookie", "m_session_id="+t.token)
		}
	}
	return t.base.RoundTrip(req)
}

// client speaks to a hub about one repository. As a [remote], it speaks Hugging Face's API.
type client struct {
	http     *http.Client
	close    func()
	hub      Hub
	endpoint *url.URL
	repo     string
	timing   timing
	logger   *slog.Logger
}

func newClient(env environment, repo string, timing timing, logger *slog.Logger) *client {
	transport := &http.Transport{Proxy: http.ProxyFromEnvironment, ForceAttemptHTTP2: true}
	return &client{
		http: &http.Client{
			Transport:     authTransport{base: transport, endpoint: env.endpoint, token: env.token, hub: env.hub},
			CheckRedirect: checkRedirect,
		},
		close:    transport.CloseIdleConnections,
		endpoint: env.endpoint,
		hub:      env.hub,
		repo:     repo,
		timing:   timing,
		logger:   logger,
	}
}

// checkRedirect stops a HEAD request at the redirect that describes a large
// file: the storage server behind it knows neither its hash nor its commit.
func checkRedirect(req *http.Request, via []*http.Request) error {
	if req.Method == http.MethodHead && req.Response.Header.Get("X-Linked-Size") != "" {
		return http.ErrUseLastResponse
	}
	if len(via) >= maxRedirects {
		return errors.New("too many redirects")
	}
	return nil
}

func (c *client) fileURL(revision, name string) string {
	escaped := (&url.URL{Path: name}).EscapedPath()
	return c.endpoint.JoinPath(c.repo, "resolve", url.PathEscape(revision), escaped).String()
}

// do sends a request, for the bytes from offset on, and passes a successful
// answer to read. It gives up when the hub is silent for the stall timeout.
func (c *client) do(ctx context.Context, method, address string, offset int64, read func(*http.Response, io.Reader) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stall := time.AfterFunc(c.timing.stall, func() { cancel(fmt.Errorf("no data for %v", c.timing.stall)) })
	defer stall.Stop()

	req, err := http.NewRequestWithContext(ctx, method, address, nil)
	if err != nil {
		return err
	}
	req.Header.Set("User-Agent", "belay")
	req.Header.Set("Accept-Encoding", "identity")
	if offset > 0 {
		req.Header.Set("Range", fmt.Sprintf("bytes=%d-", offset))
	}
	resp, err := c.http.Do(req)
	if err != nil {
		// Unwrapping drops the URL, which after a redirect carries a signature.
		return networkError{cmp.Or(context.Cause(ctx), errors.Unwrap(err), err)}
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode >= http.StatusBadRequest {
		return &statusError{resp.StatusCode, resp.Header.Get("X-Error-Code"), retryAfter(resp)}
	}
	return read(resp, readerFunc(func(p []byte) (int, error) {
		stall.Reset(c.timing.stall)
		n, err := resp.Body.Read(p)
		if err != nil && err != io.EOF {
			err = networkError{cmp.Or(context.Cause(ctx), err)}
		}
		return n, err
	}))
}

// usedUpPattern matches a RateLimit header, such as "api";r=0;t=55, that says no
// requests remain. It captures the seconds until the limit is reset.
var usedUpPattern = regexp.MustCompile(`;\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)`)

// retryAfter returns how long the hub asks a client to wait, or 0.
func retryAfter(resp *http.Response) time.Duration {
	text := resp.Header.Get("Retry-After")
	if match := usedUpPattern.FindStringSubmatch(resp.Header.Get("RateLimit")); match != nil && resp.StatusCode == http.StatusTooManyRequests {
		text = match[1]
	}
	seconds, _ := strconv.ParseUint(text, 10, 32) // As in huggingface_hub, a date counts for nothing.
	return time.Duration(seconds) * time.Second
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

// retry repeats attempt while it fails in a way that may pass. An attempt that
// advanced starts the count again, so a long download survives many drops.
func (c *client) retry(ctx context.Context, name string, attempt func() (advanced bool, err error)) error {
	for failures := 1; ; failures++ {
		advanced, err := attempt()
		if advanced {
			failures = 1
		}
		if err == nil {
			return nil
		}
		transient := errors.Is(err, ErrUnavailable) || errors.Is(err, errBadPartial)
		if !transient || failures == maxAttempts || ctx.Err() != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		wait, message := c.timing.backoff<<(failures-1), "hub request failed; trying again"
		if answer, ok := errors.AsType[*statusError](err); ok && answer.retryAfter > 0 {
			if answer.retryAfter > maxRetryAfter {
				return fmt.Errorf("%s: %w, and the hub asks for a wait of %v", name, err, answer.retryAfter)
			}
			// The hub rounds its seconds down.
			wait, message = answer.retryAfter+time.Second, "the hub is limiting requests; waiting as it asks"
		}
		c.logger.Warn(message, "file", name, "error", err, "wait", wait)
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// stat describes a file, trying again after a transient failure.
func (c *client) stat(ctx context.Context, revision, name string) (file remoteFile, err error) {
	err = c.retry(ctx, name, func() (bool, error) {
		file, err = c.statOnce(ctx, revision, name)
		return false, err
	})
	return file, err
}

func (c *client) statOnce(ctx context.Context, revision, name string) (remoteFile, error) {
	file := remoteFile{name: name}
	err := c.do(ctx, http.MethodHead, c.fileURL(revision, name), 0, func(resp *http.Response, _ io.Reader) error {
		etag := cmp.Or(header(resp, "X-Linked-Etag"), header(resp, "ETag"))
		file.hash = strings.Trim(strings.TrimPrefix(etag, "W/"), `"`)
		file.commit = header(resp, "X-Repo-Commit")
		file.size = resp.ContentLength
		if size, err := strconv.ParseInt(header(resp, "X-Linked-Size"), 10, 64); err == nil {
			file.size = size
		}
		// Both become file names, so nothing but hashes may pass.
		if !commitPattern.MatchString(file.commit) || !hashPattern.MatchString(file.hash) {
			return fmt.Errorf("%s sent no commit and file hash, so it is not a model hub; check HF_ENDPOINT and any proxy", c.endpoint.Host)
		}
		return nil
	})
	return file, err
}

// header returns a header from the last answer of a redirect chain that has it.
func header(resp *http.Response, key string) string {
	for ; resp != nil; resp = resp.Request.Response {
		if value := resp.Header.Get(key); value != "" {
			return value
		}
	}
	return ""
}

// list returns the repository's files, or nil. Mirrors may lack this API, so only the
// choice of a GGUF file by its quantization depends on it.
func (c *client) list(ctx context.Context, revision string) []string {
	ctx, cancel := context.WithTimeout(ctx, c.timing.check)
	defer cancel()
	names, _ := c.listOnce(ctx, revision)
	return names
}

func (c *client) listOnce(ctx context.Context, revision string) ([]string, error) {
	var listing struct {
		Siblings []struct {
			Name string `json:"rfilename"`
		} `json:"siblings"`
	}
	address := c.endpoint.JoinPath("api/models", c.repo, "revision", url.PathEscape(revision)).String()
	err := c.do(ctx, http.MethodGet, address, 0, func(_ *http.Response, body io.Reader) error {
		return json.NewDecoder(io.LimitReader(body, maxListing)).Decode(&listing)
	})
	if err != nil {
		return nil, err
	}
	var names []string
	for _, file := range listing.Siblings {
		names = append(names, file.Name)
	}
	return names, nil
}
