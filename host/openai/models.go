package openai

import (
	"net/http"

	"github.com/belay-engine/belay/host/internal/httpapi"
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
		Root: a.root, MaxModelLen: a.Engine.Info().Config.MaxModelLen,
	}
}

func (a *api) listModels(x *httpapi.Exchange) error {
	cards := make([]modelCard, len(a.Names))
	for i, name := range a.Names {
		cards[i] = a.card(name)
	}
	return x.Respond(http.StatusOK, map[string]any{"object": "list", "data": cards})
}

func (a *api) showModel(x *httpapi.Exchange) error {
	name := x.Request.PathValue("model")
	if name == "" {
		return a.listModels(x)
	}
	if err := a.CheckModel(name); err != nil {
		return err
	}
	return x.Respond(http.StatusOK, a.card(name))
}
