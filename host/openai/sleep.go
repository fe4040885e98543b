package openai

import (
	"net/http"
	"slices"
	"strconv"

	"github.com/belay-engine/belay/host/internal/httpapi"
)

// sleep treats vLLM's levels 1 and 2 alike, since the weights come back from their files.
func (a *api) sleep(x *httpapi.Exchange) error {
	query, level := x.Request.URL.Query(), 1
	if query.Has("level") {
		if level, _ = strconv.Atoi(query.Get("level")); level != 1 && level != 2 {
			return httpapi.Errorf(http.StatusBadRequest, "level", "level is %q, but must be 1 or 2", httpapi.Excerpt(query.Get("level")))
		}
	}
	if mode := query.Get("mode"); query.Has("mode") && mode != "wait" {
		return httpapi.Errorf(http.StatusBadRequest, "mode", "mode is %q, but can only be wait: running requests finish first", httpapi.Excerpt(mode))
	}
	if err := a.Engine.Sleep(x.Request.Context()); err != nil {
		return err
	}
	return x.Respond(http.StatusOK, map[string]any{"status": "sleeping", "level": level})
}

func (a *api) wakeUp(x *httpapi.Exchange) error {
	tags := x.Request.URL.Query()["tags"]
	if tags != nil && !slices.Equal(slices.Sorted(slices.Values(tags)), []string{"kv_cache", "weights"}) {
		return httpapi.Errorf(http.StatusBadRequest, "tags", "tags must be left out, or be both weights and kv_cache: Belay cannot wake up in part")
	}
	if err := a.Engine.WakeUp(x.Request.Context()); err != nil {
		return err
	}
	return x.Respond(http.StatusOK, map[string]any{"status": "awake", "tags": tags})
}

func (a *api) showSleeping(x *httpapi.Exchange) error {
	return x.Respond(http.StatusOK, map[string]bool{"is_sleeping": a.Engine.Sleeping()})
}

func (a *api) resetPrefixCache(x *httpapi.Exchange) error {
	a.Engine.ResetPrefixCache()
	return x.Respond(http.StatusOK, map[string]bool{"success": true})
}
