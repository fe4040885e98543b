package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/vbauerster/mpb/v8/decor"

	"github.com/belay-engine/belay/host/modelcache"
)

type modelsCmd struct {
	List modelsListCmd `cmd:"" default:"withargs" help:"List the cached models of both hubs, with their sizes."`
	Pull modelsPullCmd `cmd:"" help:"Download models, and print their folders."`
	Rm   modelsRmCmd   `cmd:"" help:"Remove models from the cache, with all their revisions."`
}

type hubFlag struct {
	Hub modelcache.Hub `placeholder:"NAME" help:"huggingface or modelscope (default: as VLLM_USE_MODELSCOPE says)."`
}

type modelsListCmd struct {
	JSON bool `help:"Print JSON, with each model's folder."`
}

func (c *modelsListCmd) Run(con console) error {
	models, err := modelcache.List()
	switch {
	case err != nil:
		return err
	case c.JSON:
		encoder := json.NewEncoder(con.out)
		encoder.SetIndent("", "  ")
		return encoder.Encode(append([]modelcache.Model{}, models...))
	case len(models) == 0:
		con.note("No models are cached. Get one with: belay models pull %s", defaultModel)
		return nil
	}
	rows, total := []string{"NAME\tHUB\tSIZE\tMODIFIED\tFILES"}, int64(0)
	for _, m := range models {
		modified, files := "-", "incomplete"
		if !m.Modified.IsZero() {
			modified = m.Modified.Format(time.DateOnly)
		}
		if m.Complete {
			files = "complete"
		}
		rows = append(rows, strings.Join([]string{m.Name, string(m.Hub), formatSize(m.Bytes), modified, files}, "\t"))
		total += m.Bytes
	}
	table := tabwriter.NewWriter(con.out, 0, 0, 2, ' ', 0)
	_, err = fmt.Fprintln(table, strings.Join(rows, "\n"))
	if err := errors.Join(err, table.Flush()); err != nil {
		return err
	}
	con.note("%s in all", formatSize(total))
	return nil
}

func formatSize(bytes int64) string {
	if bytes < 1000 {
		return fmt.Sprintf("%d B", bytes)
	}
	return fmt.Sprintf("% .1f", decor.SizeB1000(bytes))
}

type modelsPullCmd struct {
	Models   []string `arg:"" name:"model" help:"Hub names, such as ${default_model}, or owner/model:Q4_K_M for a GGUF file."`
	Revision string   `placeholder:"REF" help:"Branch, tag or commit (default: main, or master on ModelScope)."`
	From     hubFlag  `embed:""`
	Log      logFlags `embed:""`
}

func (c *modelsPullCmd) Run(con console) error {
	ctx, stop := untilSignal()
	defer stop()
	log := c.Log.logger(con.err)
	opts := modelcache.PullOptions{Hub: c.From.Hub, Revision: c.Revision, Progress: c.Log.progress(log, con.err), Logger: log}
	for _, name := range c.Models {
		dir, err := modelcache.Pull(ctx, name, opts)
		if err != nil {
			return err
		}
		if _, err := fmt.Fprintln(con.out, dir); err != nil {
			return err
		}
	}
	return nil
}

type modelsRmCmd struct {
	Models []string `arg:"" name:"model" help:"Names, exactly as belay models list shows them."`
	From   hubFlag  `embed:""`
}

// Run goes on after a model that it cannot remove, as rm does.
func (c *modelsRmCmd) Run(con console) error {
	var failures []error
	for _, name := range c.Models {
		removed, err := modelcache.Remove(name, c.From.Hub)
		for _, m := range removed {
			con.note("Removed %s (%s) from %s", m.Name, formatSize(m.Bytes), m.Dir)
		}
		failures = append(failures, err)
	}
	return errors.Join(failures...)
}
