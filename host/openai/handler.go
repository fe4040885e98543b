package openai

import (
	"cmp"
	"crypto/sha256"
	"crypto/subtle"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/budget"
)

// api holds what the routes share.
type api struct {
	engine        *host.Engine
	names         []string
	root, version string
	keyHashes     [][sha256.Size]byte
	origins       origins
	budget        *budget.Budget
	dialect       dialect
	templateArgs  templateArgs
	metrics       *metrics
	log           *slog.Logger
	started       time.Time
}

type route struct {
	pattern string
	methods []string // nil means any
	serve   func(*exchange) error
	// probe marks a route that machines poll: it needs no key, and its
	// successes are logged at debug level.
	probe bool
}

// NewHandler returns the HTTP API of an engine, which stays the caller's to
// close. Each handler has a Prometheus registry of its own.
func NewHandler(engine *host.Engine, cfg Config) (http.Handler, error) {
	if err := cfg.Validate(); err != nil {
		return nil, err
	}
	names, shared := cfg.names(), budget.New(cmp.Or(cfg.MaxRequestMemory, DefaultRequestMemory))
	a := &api{
		engine: engine, names: names, root: cmp.Or(cfg.Root, names[0]), version: cfg.Version,
		dialect: newDialect(engine, cfg), metrics: newMetrics(engine, shared, names[0]), budget: shared,
		log: orDiscard(cfg.Logger), started: time.Now(),
	}
	// Validate has read these two.
	a.templateArgs, _ = cfg.templateArgs()
	a.origins, _ = parseOrigins(cfg.AllowedOrigins)
	for _, key := range cfg.APIKeys {
		a.keyHashes = append(a.keyHashes, sha256.Sum256([]byte(key)))
	}

	get, post := []string{http.MethodGet, http.MethodHead}, []string{http.MethodPost}
	mux := http.NewServeMux()
	for _, rt := range []route{
		{pattern: "/v1/chat/completions", methods: post, serve: a.chat},
		{pattern: "/v1/completions", methods: post, serve: a.complete},
		{pattern: "/v1/models", methods: get, serve: a.listModels},
		{pattern: "/v1/models/{model...}", methods: get, serve: a.showModel},
		{pattern: "/tokenize", methods: post, serve: a.tokenize},
		{pattern: "/detokenize", methods: post, serve: a.detokenize},
		{pattern: "/version", methods: get, serve: a.showVersion},
		{pattern: "/health", methods: get, serve: a.health, probe: true},
		{pattern: "/ping", methods: slices.Concat(get, post), serve: a.health, probe: true},
		{pattern: "/metrics", methods: get, serve: a.metrics.serve, probe: true},
		{pattern: "/", serve: notFound},
	} {
		mux.HandleFunc(rt.pattern, func(w http.ResponseWriter, r *http.Request) { a.handle(rt, w, r) })
	}
	return mux, nil
}

func (a *api) handle(rt route, w http.ResponseWriter, r *http.Request) {
	ctx, account := a.budget.Open(r.Context())
	defer account.Close()
	x := newExchange(w, r.WithContext(ctx))
	var failure *apiError
	if err := a.dispatch(rt, x); err != nil {
		failure = toAPIError(err)
		x.fail(failure)
	}
	a.record(rt, x, failure)
}

func (a *api) dispatch(rt route, x *exchange) error {
	if a.origins.grant(x) {
		return nil
	}
	// A foreign page has no key, so a server that wants one is safe from it.
	if len(a.keyHashes) == 0 {
		if err := a.origins.check(x.r); err != nil {
			return err
		}
	}
	if !rt.probe && !a.authorized(x.r) {
		x.w.Header().Set("WWW-Authenticate", "Bearer")
		return newError(http.StatusUnauthorized, "", "the API key is missing or wrong: send it as Authorization: Bearer KEY")
	}
	if rt.methods != nil && !slices.Contains(rt.methods, x.r.Method) {
		x.w.Header().Set("Allow", strings.Join(rt.methods, ", "))
		return newError(http.StatusMethodNotAllowed, "", "%s takes %s, not %s", rt.pattern, rt.methods[0], excerpt(x.r.Method))
	}
	if !rt.probe {
		if err := x.account.Hold(exchangeBytes+headerBytes(x.r), "its connection"); err != nil {
			return err
		}
	}
	return rt.serve(x)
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

// authorized compares hashes, so that its time does not tell a key's length either.
func (a *api) authorized(r *http.Request) bool {
	if len(a.keyHashes) == 0 {
		return true
	}
	scheme, key, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	given, matches := sha256.Sum256([]byte(strings.TrimSpace(key))), 0
	for _, hash := range a.keyHashes {
		matches |= subtle.ConstantTimeCompare(given[:], hash[:])
	}
	return matches == 1 && strings.EqualFold(scheme, "Bearer")
}

// record counts and logs a request. A stream that failed has the failure's status.
func (a *api) record(rt route, x *exchange, failure *apiError) {
	status, level := http.StatusOK, slog.LevelInfo
	if failure != nil {
		status = failure.status
	} else if rt.probe {
		level = slog.LevelDebug
	}
	a.metrics.countRequest(rt.pattern, status)

	attrs := []any{
		"id", x.id, "method", excerpt(x.r.Method), "path", excerpt(x.r.URL.Path), "status", status,
		"duration", time.Since(x.began).Round(100 * time.Microsecond),
	}
	if x.usage.TotalTokens > 0 {
		attrs = append(attrs, "prompt_tokens", x.usage.PromptTokens, "completion_tokens", x.usage.CompletionTokens)
	}
	switch {
	case status >= http.StatusInternalServerError:
		level, attrs = slog.LevelError, append(attrs, "error", failure.message)
	case failure != nil && failure.param != "":
		attrs = append(attrs, "param", failure.param) // The message may quote the request.
	}
	a.log.Log(x.r.Context(), level, "request", attrs...)
}

func notFound(x *exchange) error {
	return newError(http.StatusNotFound, "", "there is no route %s; the completion routes are /v1/chat/completions and /v1/completions", excerpt(x.r.URL.Path))
}

func (a *api) health(x *exchange) error {
	if err := a.engine.Err(); err != nil {
		// The cause can hold a plugin's output, and this route needs no key.
		return newError(http.StatusServiceUnavailable, "", "the engine has stopped")
	}
	x.w.WriteHeader(http.StatusOK)
	return nil
}

func (a *api) showVersion(x *exchange) error {
	return x.respond(http.StatusOK, map[string]string{"version": a.version})
}
