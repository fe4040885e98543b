// Command generate shows how a program embeds the engine:
//
//	make build
//	BELAY_PLUGIN_PATH=bin go run ./examples/generate [MODEL]
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/belay-engine/belay/host"
)

func main() {
	model := "HuggingFaceTB/SmolLM2-135M-Instruct"
	if len(os.Args) > 1 {
		model = os.Args[1]
	}
	if err := run(context.Background(), model); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, model string) (err error) {
	engine, err := host.New(ctx, host.Config{Model: model, Progress: os.Stderr})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, engine.Close()) }()

	prompts := []string{"The capital of France is", "The future of AI is"}
	var requests []host.Request
	for _, prompt := range prompts {
		requests = append(requests, host.Request{
			Prompt: host.Text(prompt),
			Params: host.Params{Temperature: new(0.0), MaxTokens: 16},
		})
	}
	// The requests run as one batch.
	outputs, err := engine.Generate(ctx, requests...)
	if err != nil {
		return err
	}
	for i, output := range outputs {
		fmt.Printf("%q\n", prompts[i]+output.Text)
	}
	return nil
}
