package openai

import (
	"fmt"
	"net/http"
	"slices"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/httpapi"
)

// CheckAdapters refuses a LoRA adapter that no request could choose, because the model
// itself has its name. [NewHandler] calls it on the engine's adapters.
func (c Config) CheckAdapters(adapters []host.Adapter) error {
	for _, adapter := range adapters {
		if slices.Contains(c.names(), adapter.Name) {
			return fmt.Errorf("--lora-modules: %q is a name of the model itself; give the adapter another", adapter.Name)
		}
	}
	return nil
}

// adapterRoutes returns the routes that load and unload adapters, or ones that say how to get them.
func (a *api) adapterRoutes(allowed bool) []httpapi.Route {
	post := []string{http.MethodPost}
	routes := []httpapi.Route{
		{Pattern: "/v1/load_lora_adapter", Methods: post, Serve: a.loadAdapter},
		{Pattern: "/v1/unload_lora_adapter", Methods: post, Serve: a.unloadAdapter},
	}
	for i := 0; !allowed && i < len(routes); i++ {
		routes[i].Methods, routes[i].Serve = nil, func(*httpapi.Exchange) error {
			return httpapi.Errorf(http.StatusNotFound, "", "there is no route %s, unless the server starts with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1", routes[i].Pattern)
		}
	}
	return routes
}

func readAdapterRequest(x *httpapi.Exchange, decode func(httpapi.Object)) error {
	return x.ReadRequest(httpapi.BodyLimit{Bytes: maxAdapterRequestBytes, Values: httpapi.MaxItems}, decode)
}

func requiredName(field httpapi.Value, limit int) string {
	name := field.Name(limit)
	if name == "" {
		field.MustBe("a string that is not empty")
	}
	return name
}

func (a *api) loadAdapter(x *httpapi.Exchange) error {
	var adapter host.Adapter
	var replace bool
	if err := readAdapterRequest(x, func(body httpapi.Object) {
		name := body.Get("lora_name")
		adapter = host.Adapter{Name: requiredName(name, httpapi.MaxNameBytes), Path: requiredName(body.Get("lora_path"), maxPathBytes)}
		name.Is(!slices.Contains(a.Names, adapter.Name), "another name than the model's own")
		replace = body.Get("load_inplace").Boolean(false)
	}); err != nil {
		return err
	}
	ctx := x.Request.Context()
	if err := a.changingAdapters.Acquire(ctx, 1); err != nil {
		return err
	}
	var err error
	if !replace && slices.ContainsFunc(a.Engine.Adapters(), func(b host.Adapter) bool { return b.Name == adapter.Name }) {
		err = httpapi.Errorf(http.StatusBadRequest, "lora_name", "the LoRA adapter %q has already been loaded; set load_inplace to replace it", adapter.Name)
	} else {
		err = a.Engine.LoadAdapter(ctx, adapter)
	}
	a.changingAdapters.Release(1)
	return confirm(x, err, adapter.Name, "added")
}

func (a *api) unloadAdapter(x *httpapi.Exchange) error {
	var name string
	if err := readAdapterRequest(x, func(body httpapi.Object) { name = requiredName(body.Get("lora_name"), httpapi.MaxNameBytes) }); err != nil {
		return err
	}
	if err := a.changingAdapters.Acquire(x.Request.Context(), 1); err != nil {
		return err
	}
	err := a.Engine.UnloadAdapter(name)
	a.changingAdapters.Release(1)
	return confirm(x, err, name, "removed")
}

// confirm reports a change that has not failed in the form that vLLM's scripts look for.
func confirm(x *httpapi.Exchange, err error, name, change string) error {
	if err != nil {
		return err
	}
	x.Header().Set("X-Content-Type-Options", "nosniff")
	return x.RespondText("text/plain; charset=utf-8", fmt.Sprintf("Success: LoRA adapter '%s' %s successfully.", name, change))
}
