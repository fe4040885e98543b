// Package httpapi holds what every HTTP API of Belay shares: keys, origins, limits,
// the budget, metrics, the log, reading JSON, and sending it whole or as events.
// An API adds only routes, which decode a request and encode its result, and the
// shape of its errors.
package httpapi

import (
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/budget"
	"github.com/belay-engine/belay/host/internal/turn"
)

// Config holds the settings of a [Service], which openai.Config describes. Only
// ModelNames and MaxRequestMemory must be set.
type Config struct {
	ModelNames, APIKeys, AllowedOrigins []string
	CORS                                CORS
	MaxRequestMemory                    int64
	Turn                                turn.Config
	Logger                              *slog.Logger
}

// Validate returns the error that [New] would, without needing an engine.
func (c Config) Validate() error {
	if err := c.Turn.Validate(); err != nil {
		return err
	}
	if _, err := parseOrigins(c.AllowedOrigins); err != nil {
		return err
	}
	if err := c.CORS.validate(); err != nil {
		return err
	}
	if c.MaxRequestMemory < minRequestMemory {
		return fmt.Errorf("--max-request-memory is %d bytes, but must be at least 1M", c.MaxRequestMemory)
	}
	if slices.ContainsFunc(c.APIKeys, func(key string) bool { return key == "" || key != strings.TrimSpace(key) }) {
		return errors.New("--api-key cannot be empty, or begin or end with white space: no client could send it")
	}
	return nil
}

// Service is an engine as all the routes share it.
type Service struct {
	Engine *host.Engine
	Model  *turn.Model
	// Names lists the model's names. The first is used in responses and metrics.
	Names []string

	keyHashes [][sha256.Size]byte
	origins   origins
	cors      CORS
	budget    *budget.Budget
	metrics   *metrics
	log       *slog.Logger
}

// API is what differs between the APIs before a route runs, or when it fails.
type API struct {
	// ErrorBody returns the JSON value that reports an error.
	ErrorBody func(*Error) any
	// KeyHeader, if set, is a header that may carry the key in place of Authorization.
	KeyHeader string
	// SecretIDs, if set, matches what the log leaves out of a path.
	SecretIDs *regexp.Regexp
}

// Route is a path, and the function that serves it.
type Route struct {
	// Pattern is that of [http.ServeMux]. If it has a method, other methods go to another route.
	Pattern string
	Methods []string // nil means any
	Serve   func(*Exchange) error
	// Probe marks a route that machines poll: it needs no key, and its
	// successes are logged at debug level.
	Probe bool
	// Quiet logs a route's successes at debug level, though it needs the key.
	Quiet bool
}

// New returns the service of an engine, with a Prometheus registry of its own.
func New(engine *host.Engine, cfg Config) (*Service, error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	model, err := turn.NewModel(engine, cfg.Turn)
	if err != nil {
		return nil, err
	}
	shared := budget.New(cfg.MaxRequestMemory)
	s := &Service{
		Engine: engine, Model: model, Names: cfg.ModelNames, cors: cfg.CORS,
		budget: shared, metrics: newMetrics(engine, shared, cfg.ModelNames[0]), log: orDiscard(cfg.Logger),
	}
	s.origins, _ = parseOrigins(cfg.AllowedOrigins) // Validate has read them.
	for _, key := range cfg.APIKeys {
		s.keyHashes = append(s.keyHashes, sha256.Sum256([]byte(key)))
	}
	return s, nil
}

// Mount adds an API's routes to mux, behind the service's key, origins and budget.
func (s *Service) Mount(mux *http.ServeMux, api API, routes []Route) {
	for _, rt := range routes {
		mux.HandleFunc(rt.Pattern, func(w http.ResponseWriter, r *http.Request) { s.handle(api, rt, w, r) })
	}
}

func (s *Service) handle(api API, rt Route, w http.ResponseWriter, r *http.Request) {
	ctx, account := s.budget.Open(r.Context())
	defer account.Close()
	x := newExchange(w, r.WithContext(ctx), api)
	x.service = s
	var failure *Error
	if err := s.dispatch(rt, x); err != nil {
		failure = AsError(err)
		x.fail(failure)
	}
	s.record(rt, x, failure)
}

func (s *Service) dispatch(rt Route, x *Exchange) error {
	if preflight, err := s.origins.grant(x, s.cors); preflight {
		return err
	}
	// A foreign page has no key, so a server that wants one is safe from it.
	if len(s.keyHashes) == 0 {
		if err := s.origins.check(x.Request); err != nil {
			return err
		}
	}
	if !rt.Probe && !s.authorized(x) {
		x.w.Header().Set("WWW-Authenticate", "Bearer")
		return Errorf(http.StatusUnauthorized, "", "the API key is missing or wrong: send it as Authorization: Bearer KEY")
	}
	if rt.Methods != nil && !slices.Contains(rt.Methods, x.Request.Method) {
		x.w.Header().Set("Allow", strings.Join(rt.Methods, ", "))
		return Errorf(http.StatusMethodNotAllowed, "", "%s takes %s, not %s", rt.Pattern, rt.Methods[0], Excerpt(x.Request.Method))
	}
	if !rt.Probe {
		if err := x.Account.Hold(exchangeBytes+headerBytes(x.Request), "its connection"); err != nil {
			return err
		}
	}
	return rt.Serve(x)
}

func headerBytes(r *http.Request) int64 {
	n := len(r.RequestURI)
	for name, values := range r.Header {
		for _, v := range values {
			n += 64 + len(name) + len(v)
		}
	}
	return int64(n)
}

func (s *Service) authorized(x *Exchange) bool {
	header := x.Request.Header
	scheme, bearer, _ := strings.Cut(header.Get("Authorization"), " ")
	return len(s.keyHashes) == 0 || strings.EqualFold(scheme, "Bearer") && s.isKey(bearer) || x.api.KeyHeader != "" && s.isKey(header.Get(x.api.KeyHeader))
}

// isKey compares hashes, so that its time does not tell a key's length either.
func (s *Service) isKey(key string) bool {
	given, matches := sha256.Sum256([]byte(strings.TrimSpace(key))), 0
	for _, hash := range s.keyHashes {
		matches |= subtle.ConstantTimeCompare(given[:], hash[:])
	}
	return matches == 1
}

// record counts and logs a request. A stream that failed has the failure's status.
func (s *Service) record(rt Route, x *Exchange, failure *Error) {
	status, level := http.StatusOK, slog.LevelInfo
	if failure != nil {
		status = failure.Status
	} else if rt.Probe || rt.Quiet {
		level = slog.LevelDebug
	}
	s.metrics.countRequest(rt.Pattern, status)

	path := Excerpt(x.Request.URL.Path)
	if x.api.SecretIDs != nil {
		path = x.api.SecretIDs.ReplaceAllLiteralString(path, "{id}")
	}
	attrs := []any{
		"id", x.ID, "method", Excerpt(x.Request.Method), "path", path, "status", status,
		"duration", time.Since(x.Began).Round(100 * time.Microsecond),
	}
	if x.Usage.Prompt > 0 {
		attrs = append(attrs, "prompt_tokens", x.Usage.Prompt, "completion_tokens", x.Usage.Output)
	}
	switch {
	case status >= http.StatusInternalServerError:
		level, attrs = slog.LevelError, append(attrs, "error", failure.Message)
	case failure != nil && failure.Param != "":
		attrs = append(attrs, "param", failure.Param) // The message may quote the request.
	}
	s.log.Log(x.Request.Context(), level, "request", attrs...)
}
