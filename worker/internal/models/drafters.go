package models

import (
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/worker/nn"
)

// drafters lists the families that read their target's states by a method, under the class
// in the drafter's own config.json. For MTP that is the target's.
func drafters(plugin.DraftMethod) []nn.Architecture { return nil }
