package main

import (
	"context"
	"errors"
	"slices"

	"github.com/belay-engine/belay/host"
)

// samplingFlags left out take the checkpoint's generation_config.json.
type samplingFlags struct {
	MaxTokens         size              `placeholder:"N" help:"Most tokens to generate (default: 256 for generate; for chat, what the context allows)."`
	MinTokens         int               `placeholder:"N" help:"Tokens to generate before stopping is allowed."`
	Temperature       *float64          `placeholder:"T" help:"0 is greedy (default: the model's, else 1)."`
	TopP              *float64          `placeholder:"P" help:"Keep the likeliest tokens up to this probability."`
	TopK              *int              `placeholder:"K" help:"Keep the K likeliest tokens; 0 keeps all."`
	MinP              *float64          `placeholder:"P" help:"Keep tokens at least this share as likely as the likeliest."`
	RepetitionPenalty *float64          `placeholder:"X" help:"Above 1 discourages tokens of the prompt and the output."`
	FrequencyPenalty  float64           `placeholder:"X" help:"From -2 to 2, for each time a token was generated."`
	PresencePenalty   float64           `placeholder:"X" help:"From -2 to 2, once a token was generated."`
	LogitBias         map[int32]float64 `placeholder:"ID=BIAS" mapsep:"," help:"Add to a token's logit."`
	Seed              *int64            `placeholder:"N" help:"Make sampling repeatable."`
	Stop              []string          `placeholder:"TEXT" sep:"none" help:"Stop at this string; may be repeated."`
	StopTokenIDs      []int32           `name:"stop-token-ids" placeholder:"ID" help:"Stop at these tokens."`
	IgnoreEOS         bool              `name:"ignore-eos" help:"Go on past the model's end-of-text tokens."`
	Adapter           string            `placeholder:"NAME" help:"LoRA adapter to generate with: a folder, a hub name, or a name in --lora-modules."`
}

func (f samplingFlags) params() host.Params {
	return host.Params{
		MaxTokens:         int(f.MaxTokens),
		MinTokens:         f.MinTokens,
		Temperature:       f.Temperature,
		TopP:              f.TopP,
		TopK:              f.TopK,
		MinP:              f.MinP,
		RepetitionPenalty: f.RepetitionPenalty,
		FrequencyPenalty:  f.FrequencyPenalty,
		PresencePenalty:   f.PresencePenalty,
		LogitBias:         f.LogitBias,
		Seed:              f.Seed,
		Stop:              f.Stop,
		StopTokens:        f.StopTokenIDs,
		IgnoreEOS:         f.IgnoreEOS,
		Adapter:           f.Adapter,
	}
}

// startEngine returns an engine that can generate with the flags. The caller closes it.
func (f samplingFlags) startEngine(ctx context.Context, cfg host.Config) (*host.Engine, error) {
	if f.Adapter == "" && len(cfg.Adapters) > 0 {
		cfg.Logger.Warn("generating with the base model; --adapter chooses one of --lora-modules")
	}
	cfg.EnableLoRA = cfg.EnableLoRA || f.Adapter != ""
	engine, err := host.New(ctx, cfg)
	if err != nil {
		return nil, err
	}
	listed := slices.ContainsFunc(cfg.Adapters, func(a host.Adapter) bool { return a.Name == f.Adapter })
	if err = engine.CheckGenerates(); err == nil && f.Adapter != "" && !listed {
		err = engine.LoadAdapter(ctx, host.Adapter{Name: f.Adapter, Path: f.Adapter})
	}
	if err != nil {
		return nil, errors.Join(err, engine.Close())
	}
	return engine, nil
}
