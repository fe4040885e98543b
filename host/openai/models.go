package openai

import (
	"net/http"
	"slices"
	"strings"
)

type modelCard struct {
	ID          string  `json:"id"`
	Object      string  `json:"object"`
	Created     int64   `json:"created"`
	OwnedBy     string  `json:"owned_by"`
	Root        string  `json:"root"`
	Parent      *string `json:"parent"`
	MaxModelLen int     `json:"max_model_len"`
}

func (a *api) card(name string) modelCard {
	return modelCard{
		ID: name, Object: "model", Created: a.started.Unix(), OwnedBy: "belay",
		Root: a.root, MaxModelLen: a.engine.Info().Config.MaxModelLen,
	}
}

func (a *api) listModels(x *exchange) error {
	cards := make([]modelCard, len(a.names))
	for i, name := range a.names {
		cards[i] = a.card(name)
	}
	return x.respond(http.StatusOK, map[string]any{"object": "list", "data": cards})
}

func (a *api) showModel(x *exchange) error {
	name := x.r.PathValue("model")
	if name == "" {
		return a.listModels(x)
	}
	if err := a.checkModel(name); err != nil {
		return err
	}
	return x.respond(http.StatusOK, a.card(name))
}

func (a *api) checkModel(name string) error {
	if name == "" || slices.Contains(a.names, name) {
		return nil
	}
	return newError(http.StatusNotFound, "model", "The model `%s` does not exist. This server has: %s", excerpt(name), strings.Join(a.names, ", "))
}
