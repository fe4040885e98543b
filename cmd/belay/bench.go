package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"slices"

	"github.com/belay-engine/belay/cmd/belay/internal/bench"
	"github.com/belay-engine/belay/cpu/roofline"
	"github.com/belay-engine/belay/host"
)

type benchCmd struct {
	Model       string `arg:"" optional:"" default:"${default_model}" help:"A checkpoint's folder, GGUF file or hub name (default: ${default_model})."`
	InputLen    []size `default:"128" placeholder:"N" help:"Prompt lengths to measure (default: 128)."`
	OutputLen   size   `default:"64" placeholder:"N" help:"Tokens to decode after each stream's first (default: 64)."`
	Concurrency []size `default:"1,16" placeholder:"N" help:"Numbers of streams to measure each length with (default: 1,16)."`
	Rounds      size   `default:"3" placeholder:"N" help:"Times to repeat every measurement (default: 3)."`
	JSON        bool   `name:"json" help:"Print the report as JSON."`
	Profile     string `placeholder:"DIR" help:"Save pprof profiles of the host and the plugin, and leave the machine's limits unmeasured."`

	Engine engineFlags `embed:"" group:"Engine:"`
	Log    logFlags    `embed:""`
}

func (c *benchCmd) Run(con console) error {
	ctx, stop := untilSignal()
	defer stop()
	cfg, err := c.Engine.config(c.Model, c.Log.logger(con.err), con)
	if err != nil {
		return err
	}
	plan, err := c.plan()
	if err != nil {
		return err
	}
	var report bench.Report
	measure := func() (err error) {
		report, err = c.measure(ctx, cfg, plan)
		return err
	}
	if c.Profile == "" {
		err = measure()
	} else if err = profileBoth(c.Profile, measure); err == nil {
		con.note("The profiles are in %s; read one with go tool pprof.", c.Profile)
	}
	if err != nil {
		return err
	}
	report.Model = c.Model
	if c.JSON {
		return json.NewEncoder(con.out).Encode(report)
	}
	_, err = fmt.Fprint(con.out, report)
	return err
}

func (c *benchCmd) plan() (bench.Plan, error) {
	plan := bench.Plan{Rounds: int(c.Rounds)}
	for _, length := range c.InputLen {
		for _, streams := range c.Concurrency {
			plan.Workloads = append(plan.Workloads, bench.Workload{Streams: int(streams), InputLen: int(length), OutputLen: int(c.OutputLen)})
		}
	}
	if len(plan.Workloads) == 0 || slices.Contains(slices.Concat(c.InputLen, c.Concurrency, []size{c.OutputLen, c.Rounds}), 0) {
		return plan, errors.New("--input-len, --output-len, --concurrency and --rounds each need a number above 0")
	}
	return plan, nil
}

func (c *benchCmd) measure(ctx context.Context, cfg host.Config, plan bench.Plan) (_ bench.Report, err error) {
	engine, err := host.New(ctx, cfg)
	if err != nil {
		return bench.Report{}, err
	}
	defer func() { err = cmp.Or(err, engine.Close()) }()
	if err := engine.CheckGenerates(); err != nil {
		return bench.Report{}, fmt.Errorf("bench measures generation, but %w", err)
	}
	// The probe runs in this process, and would be most of its profile.
	if info := engine.Info(); info.Platform.Name == "cpu" && c.Profile == "" {
		plan.Probe = func() (bench.Limits, error) {
			bandwidth, err := roofline.ReadBandwidth(info.Config.Threads)
			return bench.Limits{BytesPerSecond: bandwidth, FLOPS: roofline.PeakFLOPS(info.Config.Threads)}, err
		}
	}
	return plan.Run(ctx, engine)
}

// profileBoth saves profiles of this process during work, and of the plugins
// that work starts.
func profileBoth(dir string, work func() error) error {
	if err := cmp.Or(os.MkdirAll(dir, 0o777), os.Setenv("BELAY_PLUGIN_PROFILE", dir)); err != nil {
		return fmt.Errorf("--profile: %w", err)
	}
	cpu, cpuErr := os.Create(filepath.Join(dir, "host.cpu.pprof"))
	heap, heapErr := os.Create(filepath.Join(dir, "host.heap.pprof"))
	if err := cmp.Or(cpuErr, heapErr); err != nil {
		return fmt.Errorf("--profile: %w", err)
	}
	if err := pprof.StartCPUProfile(cpu); err != nil {
		return fmt.Errorf("--profile: %w", err)
	}
	err := work()
	pprof.StopCPUProfile()
	runtime.GC() // The heap profile is as of the last collection.
	return errors.Join(err, cpu.Close(), pprof.WriteHeapProfile(heap), heap.Close())
}
