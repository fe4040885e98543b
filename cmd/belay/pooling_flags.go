package main

import (
	"fmt"

	"github.com/belay-engine/belay/host"
)

// poolingFlags choose between generating, embedding and scoring.
type poolingFlags struct {
	Runner       string `default:"auto" help:"generate, or pooling for a model that embeds or scores texts. With auto the checkpoint decides."`
	Convert      string `default:"auto" help:"embed or classify, for a pooling model whose checkpoint does not say, or says otherwise."`
	Task         string `default:"auto" help:"vLLM's older form of --runner and --convert: generate, embed, score or classify."`
	PoolerConfig string `placeholder:"JSON" aliases:"override-pooler-config" help:"Pooling in place of the checkpoint's, such as {\"pooling_type\":\"MEAN\",\"normalize\":true}."`
}

func (f poolingFlags) apply(cfg *host.Config) error {
	cfg.Runner, cfg.Convert, cfg.PoolerConfig = f.Runner, f.Convert, f.PoolerConfig
	runner, convert := "pooling", f.Convert
	switch f.Task {
	case "", "auto":
		return nil
	case "generate":
		runner = f.Task
	case "embed", "embedding":
		convert = "embed"
	case "classify":
		convert = f.Task
	case "score": // Both kinds of pooling model can score.
	default:
		return fmt.Errorf("--task is %q, but Belay has only generate, embed, score and classify", f.Task)
	}
	if f.Runner != "auto" && f.Runner != runner || f.Convert != "auto" && f.Convert != convert {
		return fmt.Errorf("--task %s contradicts --runner %s with --convert %s; leave it out", f.Task, f.Runner, f.Convert)
	}
	cfg.Runner, cfg.Convert = runner, convert
	return nil
}
