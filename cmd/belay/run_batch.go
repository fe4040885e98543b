package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/belay-engine/belay/host/openai"
	"github.com/belay-engine/belay/host/openai/batch"
)

type runBatchCmd struct {
	Model string `arg:"" optional:"" help:"A checkpoint's folder, GGUF file or hub name; --model gives it too."`

	InputFile  string `short:"i" required:"" placeholder:"FILE" help:"Requests, a JSON object on each line."`
	OutputFile string `short:"o" required:"" placeholder:"FILE" help:"Answers, in the same order."`
	Resume     bool   `help:"Keep the answers in the output, and run the rest."`
	Overwrite  bool   `help:"Discard what the output holds."`

	API    apiFlags    `embed:"" group:"API:"`
	Engine engineFlags `embed:"" group:"Engine:"`
	Log    logFlags    `embed:""`
}

func (c *runBatchCmd) Run(con console) (err error) {
	ctx, stop := untilSignal()
	defer stop()
	cfg, err := c.API.config(c.Model, c.Engine, openai.Config{}, c.Log.timedLogger(con.err), con)
	if err != nil {
		return err
	}
	job, err := batch.Open(batch.Config{Input: c.InputFile, Output: c.OutputFile, Resume: c.Resume, Overwrite: c.Overwrite})
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, job.Close()) }()

	before := job.Counts()
	if before.Done > 0 {
		con.note("%s already answers %d of %d requests", c.OutputFile, before.Done, before.Total)
	}
	// Even a complete output needs the model, to tell whether the answers are its own.
	if err := runJob(ctx, job, cfg, con); err != nil {
		return err
	}
	counts := job.Counts()
	con.note("%s: %d requests, of which %d succeeded and %d failed", c.OutputFile, counts.Total, counts.Total-counts.Failed, counts.Failed)
	return nil
}

func runJob(ctx context.Context, job *batch.Job, cfg apiConfig, con console) (err error) {
	// The output is the record of each request, so the handler needs no log.
	cfg.api.Logger = nil
	engine, handler, err := cfg.start(ctx)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, engine.Close()) }()

	settings, err := answerSettings(ctx, cfg, engine.Info())
	if err != nil {
		return err
	}
	for _, adapter := range engine.Adapters() {
		settings["adapter "+adapter.Name] = engine.AdapterDigest(adapter.Name)
	}
	// With samples in waiting, a row that falls free is taken in the next step.
	err = job.Run(ctx, handler, batch.Options{Concurrency: 2 * engine.Info().Config.MaxNumSeqs, Seed: cfg.engine.Seed, Settings: settings, Progress: con.err})
	if err == nil || errors.Is(err, batch.ErrOtherModel) {
		return err
	}
	counts := job.Counts()
	advice := fmt.Sprintf("stopped after %d of %d requests; --resume runs those that the output lacks", counts.Done, counts.Total)
	if errors.Is(err, context.Canceled) {
		con.note("%s", advice)
	}
	return fmt.Errorf("%w; %s", err, advice)
}
