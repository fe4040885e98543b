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

// cards lists the model's names, and then its LoRA adapters.
func (a *api) cards() (cards []modelCard) {
	add := func(name, root string, parent *string) {
		cards = append(cards, modelCard{
			ID: name, Object: "model", Created: a.started.Unix(), OwnedBy: "belay",
			Root: root, Parent: parent, MaxModelLen: a.Engine.Info().Config.MaxModelLen,
		})
	}
	for _, name := range a.Names {
		add(name, a.root, nil)
	}
	for _, adapter := range a.Engine.Adapters() {
		add(adapter.Name, adapter.Path, &a.Names[0])
	}
	return cards
}

func (a *api) listModels(x *httpapi.Exchange) error {
	return x.Respond(http.StatusOK, map[string]any{"object": "list", "data": a.cards()})
}

func (a *api) showModel(x *httpapi.Exchange) error {
	name := x.Request.PathValue("model")
	if name == "" {
		return a.listModels(x)
	}
	for _, card := range a.cards() {
		if card.ID == name {
			return x.Respond(http.StatusOK, card)
		}
	}
	return a.NoSuchModel(name)
}
