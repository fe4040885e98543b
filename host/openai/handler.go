package openai

import (
	"cmp"
	"net/http"
	"regexp"
	"slices"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/anthropic"
	"github.com/belay-engine/belay/host/internal/httpapi"
	"github.com/belay-engine/belay/host/internal/web"
)

// api holds what the routes share.
type api struct {
	*httpapi.Service
	root, version string
	started       time.Time
	responses     *responseStore
	// changingAdapters is held from the check of an adapter's name to the end of its load.
	changingAdapters *semaphore.Weighted
}

// NewHandler returns the HTTP API of an engine, which stays the caller's to
// close. Each handler has a Prometheus registry of its own.
func NewHandler(engine *host.Engine, cfg Config) (http.Handler, error) {
	if err := cmp.Or(cfg.Validate(), cfg.CheckAdapters(engine.Adapters())); err != nil {
		return nil, err
	}
	service, err := httpapi.New(engine, cfg.service())
	if err != nil {
		return nil, err
	}
	a := &api{Service: service, root: cmp.Or(cfg.Root, service.Names[0]), version: cfg.Version, started: time.Now()}
	a.responses, a.changingAdapters = newResponseStore(cfg.service().MaxRequestMemory), semaphore.NewWeighted(1)

	get, post := []string{http.MethodGet, http.MethodHead}, []string{http.MethodPost}
	mux := http.NewServeMux()
	service.Mount(mux, httpapi.API{ErrorBody: errorBody, SecretIDs: regexp.MustCompile(idPattern)}, []httpapi.Route{
		{Pattern: "/v1/chat/completions", Methods: post, Serve: a.chat},
		{Pattern: "/v1/completions", Methods: post, Serve: a.complete},
		{Pattern: "/v1/responses", Methods: post, Serve: a.createResponse},
		{Pattern: "/v1/responses/{id}", Methods: []string{http.MethodGet, http.MethodHead, http.MethodDelete}, Serve: a.serveStored},
		{Pattern: "/v1/embeddings", Methods: post, Serve: a.embed},
		{Pattern: "/v1/score", Methods: post, Serve: a.score},
		{Pattern: "/score", Methods: post, Serve: a.score},
		{Pattern: "/v1/rerank", Methods: post, Serve: a.rerank},
		{Pattern: "/v2/rerank", Methods: post, Serve: a.rerank},
		{Pattern: "/rerank", Methods: post, Serve: a.rerank},
		{Pattern: "/invocations", Methods: post, Serve: a.invoke},
		{Pattern: "/v1/models", Methods: get, Serve: a.listModels},
		{Pattern: "/v1/models/{model...}", Methods: get, Serve: a.showModel},
		{Pattern: "/tokenize", Methods: post, Serve: a.tokenize},
		{Pattern: "/detokenize", Methods: post, Serve: a.detokenize},
		{Pattern: "/start_profile", Methods: post, Serve: a.startProfile},
		{Pattern: "/stop_profile", Methods: post, Serve: a.stopProfile},
		{Pattern: "/sleep", Methods: post, Serve: a.sleep},
		{Pattern: "/wake_up", Methods: post, Serve: a.wakeUp},
		{Pattern: "/is_sleeping", Methods: get, Serve: a.showSleeping},
		{Pattern: "/reset_prefix_cache", Methods: post, Serve: a.resetPrefixCache},
		{Pattern: "/version", Methods: get, Serve: a.showVersion},
		{Pattern: "/health", Methods: get, Serve: a.health, Probe: true},
		{Pattern: "/ping", Methods: slices.Concat(get, post), Serve: a.health, Probe: true},
		{Pattern: "/metrics", Methods: get, Serve: a.ServeMetrics, Probe: true},
		{Pattern: "/", Serve: notFound},
	})
	service.Mount(mux, httpapi.API{ErrorBody: errorBody}, slices.Concat(a.adapterRoutes(cfg.AllowAdapterUpdates), web.Routes(service)))
	anthropic.Mount(mux, service, decodeSharedFields)
	return mux, nil
}

func notFound(x *httpapi.Exchange) error {
	return httpapi.Errorf(http.StatusNotFound, "", "there is no route %s; the completion routes are /v1/chat/completions, /v1/completions, /v1/responses and /v1/messages, "+
		"and those of a pooling model /v1/embeddings, /v1/score and /v1/rerank", httpapi.Excerpt(x.Request.URL.Path))
}

func (a *api) health(x *httpapi.Exchange) error {
	if err := a.Engine.Err(); err != nil {
		// The cause can hold a plugin's output, and this route needs no key.
		return httpapi.Errorf(http.StatusServiceUnavailable, "", "the engine has stopped")
	}
	x.RespondEmpty(http.StatusOK)
	return nil
}

func (a *api) showVersion(x *httpapi.Exchange) error {
	return x.Respond(http.StatusOK, map[string]string{"version": a.version})
}
