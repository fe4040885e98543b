package host_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"

	"github.com/belay-engine/belay/host"
)

// The engine needs a plugin: install belay-platform-cpu beside this program, or
// name its folder in BELAY_PLUGIN_PATH.
func ExampleEngine_Stream() {
	ctx := context.Background()
	engine, err := host.New(ctx, host.Config{Model: "HuggingFaceTB/SmolLM2-135M-Instruct"})
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = engine.Close() }()

	stream, err := engine.Stream(ctx, host.Request{
		Prompt: host.Chat{Messages: []host.Message{{Role: "user", Content: "What is a belay?"}}},
		Params: host.Params{Temperature: new(0.7), MaxTokens: 100},
	})
	if err != nil {
		log.Print(err)
		return
	}
	defer stream.Close()
	for {
		piece, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return
		}
		if err := errors.Join(err, piece.Err); err != nil {
			log.Print(err)
			return
		}
		fmt.Print(piece.Text)
	}
}
