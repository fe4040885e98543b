package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/configjson"
)

type loraFlags struct {
	EnableLoRA  bool     `name:"enable-lora" negatable:"" help:"Make room for LoRA adapters."`
	LoRAModules []string `name:"lora-modules" nargs:"+" repeatable:"" objects:"" placeholder:"NAME=PATH" sep:"none" help:"PEFT adapters to load, each a folder or a hub name. Also as JSON: {\"name\":...,\"path\":...}."`
	MaxLoRAs    size     `name:"max-loras" placeholder:"N" help:"Most adapters in a step; requests for others wait their turn (default: 4)."`
	MaxLoRARank size     `name:"max-lora-rank" placeholder:"N" help:"Highest rank that an adapter may have (default: 16)."`
}

func (f loraFlags) apply(cfg *host.Config) error {
	cfg.EnableLoRA, cfg.MaxLoRAs, cfg.MaxLoRARank = f.EnableLoRA, int(f.MaxLoRAs), int(f.MaxLoRARank)
	for _, module := range f.LoRAModules {
		// An adapter's parent is the one model that is served, whatever the JSON calls it.
		var a struct {
			Name   string `json:"name"`
			Path   string `json:"path"`
			Parent string `json:"base_model_name"`
		}
		if !strings.HasPrefix(strings.TrimSpace(module), "{") {
			a.Name, a.Path, _ = strings.Cut(module, "=")
		} else if err := configjson.UnmarshalKnown([]byte(module), &a); err != nil {
			return fmt.Errorf("--lora-modules %s: %w", module, err)
		}
		if a.Name == "" || a.Path == "" {
			return fmt.Errorf("--lora-modules has %q, but takes NAME=PATH, or JSON with a name and a path", module)
		}
		cfg.Adapters = append(cfg.Adapters, host.Adapter{Name: a.Name, Path: a.Path})
	}
	return nil
}

const adapterUpdatesVariable = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"

// adapterUpdatesAllowed reads the variable as vLLM does.
func adapterUpdatesAllowed() bool {
	value := strings.ToLower(strings.TrimSpace(os.Getenv(adapterUpdatesVariable)))
	return value == "1" || value == "true"
}
