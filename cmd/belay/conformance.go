package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"regexp"
	"slices"
	"time"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/plugin/client"
	"github.com/belay-engine/belay/plugin/conformance"
)

type conformanceCmd struct {
	Device             string         `required:"" placeholder:"NAME" help:"The plugin to test: cpu, ascend (or npu), or any name that belay plugins lists."`
	JSON               bool           `name:"json" help:"Print one JSON object."`
	Match              *regexp.Regexp `name:"run" placeholder:"REGEXP" help:"Run only the checks whose names match."`
	Timeout            duration       `placeholder:"TIME" help:"How long one call may take before the plugin counts as hung (default: 2m)."`
	TensorParallelSize size           `placeholder:"N" help:"Run every check with the model shared among N devices (default: 1)."`
	Plugins            pluginFlags    `embed:""`
	PluginAttach       string         `placeholder:"ADDRESS" env:"BELAY_PLUGIN_ATTACH" help:"Use a plugin that was started by hand with --debug."`
	Log                logFlags       `embed:""`
}

func (c *conformanceCmd) Run(con console) error {
	ctx, stop := untilSignal()
	defer stop()
	log := c.Log.logger(con.err)
	opts := conformance.Options{
		Client: client.Options{SHA256: c.Plugins.PluginSHA256, Attach: c.PluginAttach},
		Match:  c.Match, Timeout: time.Duration(c.Timeout), TensorParallelSize: int(c.TensorParallelSize),
	}
	if c.Plugins.PluginRevision != 0 {
		opts.Client.Revisions = []int{c.Plugins.PluginRevision}
	}
	if log.Enabled(ctx, slog.LevelDebug) {
		// Otherwise dozens of processes would each log their start-up.
		opts.Client.Logger = log
	}
	if !c.JSON {
		// If these cannot be written, neither can the summary.
		opts.Progress = func(r conformance.Result) { _, _ = fmt.Fprintln(con.out, r) }
	}
	candidate, err := c.find(ctx, log)
	if err != nil {
		return err
	}
	report, err := conformance.Check(ctx, candidate, opts)
	if err != nil {
		return err
	}
	if c.JSON {
		err = json.NewEncoder(con.out).Encode(report)
	} else {
		_, err = fmt.Fprintf(con.out, "%d passed, %d failed, %d skipped\n", report.Passed, report.Failed, report.Skipped)
	}
	if report.Failed > 0 {
		return fmt.Errorf("%s does not conform: %d of %d checks failed", c.Device, report.Failed, len(report.Checks))
	}
	return err
}

// find returns the plugin that the other commands would use for the device.
func (c *conformanceCmd) find(ctx context.Context, log *slog.Logger) (client.Candidate, error) {
	name := c.Device
	if name == "npu" {
		name = "ascend"
	}
	if c.PluginAttach != "" {
		return client.Candidate{Name: name, Path: "(attached)"}, nil
	}
	cfg, err := c.Plugins.config()
	if err != nil {
		return client.Candidate{}, err
	}
	infos, err := host.Plugins(ctx, cfg, log)
	if err != nil {
		return client.Candidate{}, err
	}
	named := slices.DeleteFunc(slices.Clone(infos), func(info host.PluginInfo) bool { return info.Name != name })
	if len(named) == 0 {
		return client.Candidate{}, fmt.Errorf("--device %s: no belay-platform-%[1]s was found. Name its folder with --plugin-dir; belay plugins lists the others", name)
	}
	// If none seems usable the suite tries the first: it waits longer for a slow
	// driver than a listing does, and says what is wrong.
	info := named[max(0, slices.IndexFunc(named, func(info host.PluginInfo) bool { return info.Err == nil }))]
	if info.Err == nil {
		log.Info("testing", "plugin", info.Path, "version", info.Description.Version, "device", deviceEntry(info.Description.Devices[0]))
	}
	return client.Candidate{Name: name, Path: info.Path, Args: info.Args}, nil
}
