package platform

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/belay-engine/belay/plugin/client"
)

// Auto starts the first accelerator that reports a device, else the first usable
// candidate called fallback. It does not fall back if the machine has an accelerator
// that cannot be used, or may have one. It also returns why it chose as it did.
func Auto(ctx context.Context, fallback string, candidates []client.Candidate, options client.Options) (*Plugin, string, error) {
	return choose(ctx, fallback, Survey(ctx, candidates, options), options, namedTimeout)
}

// choose is Auto after the survey. It closes the probes that it does not choose.
func choose(ctx context.Context, fallback string, probes []Probe, options client.Options, patience time.Duration) (*Plugin, string, error) {
	if !slices.ContainsFunc(probes, Probe.usableAccelerator) {
		retryLate(ctx, fallback, probes, options, patience)
	}
	why, chosen := "it is an accelerator and reports a device", slices.IndexFunc(probes, Probe.usableAccelerator)
	blocking := reasons(probes, func(p Probe) bool { return p.blocks(fallback) })
	if chosen < 0 && blocking == "" {
		why = "no accelerator reports a device"
		chosen = slices.IndexFunc(probes, func(p Probe) bool { return p.Err == nil && p.Candidate.Name == fallback })
	}
	for i, p := range probes {
		if i != chosen {
			p.Close()
		}
		if p.Err != nil {
			logSkipped(ctx, options.Logger, p, chosen >= 0)
		}
	}

	switch failures := reasons(probes, func(p Probe) bool { return p.Err != nil }); {
	case chosen >= 0:
		return probes[chosen].Plugin, why, nil
	case ctx.Err() != nil:
		return nil, "", context.Cause(ctx)
	case blocking != "":
		return nil, "", fmt.Errorf("--device auto: %s. Fix that, or pass --device %s to run without an accelerator", blocking, fallback)
	case failures != "":
		return nil, "", errors.New("no usable platform plugin: " + failures)
	}
	return nil, "", fmt.Errorf("no usable platform plugin: put belay-platform-%s beside this program or in a folder of BELAY_PLUGIN_PATH", fallback)
}

func (p Probe) usableAccelerator() bool { return p.Err == nil && p.Plugin.Description.Accelerator }

// blocks reports whether the candidate's failure rules out the fallback. A plugin
// that gave no answer may have been stopped by its own device. One that cannot even
// start does not count: that is how a program fares without its vendor's libraries.
func (p Probe) blocks(fallback string) bool {
	if p.Err == nil || p.Candidate.Name == fallback {
		return false
	}
	if p.Plugin == nil {
		return p.started || p.late
	}
	return p.Plugin.Description.Accelerator && p.Plugin.Description.Installed
}

// retryLate gives the candidates that ran out of time a longer try, all at once. A
// healthy accelerator's libraries can take longer to load than a survey allows.
func retryLate(ctx context.Context, fallback string, probes []Probe, options client.Options, timeout time.Duration) {
	var wg sync.WaitGroup
	for i, p := range probes {
		if p.late && p.Candidate.Name != fallback {
			options.Logger.Warn("waiting for a slow plugin, which --device "+fallback+" would skip", "plugin", p.Candidate.Path, "timeout", timeout)
			wg.Go(func() { probes[i] = probe(ctx, p.Candidate, options, timeout) })
		}
	}
	wg.Wait()
}

// reasons joins the errors of the probes that match.
func reasons(probes []Probe, match func(Probe) bool) string {
	var texts []string
	for _, p := range probes {
		if match(p) {
			texts = append(texts, p.Err.Error())
		}
	}
	return strings.Join(texts, "; ")
}

// logSkipped warns of a broken plugin or installation. A plugin that merely has no
// device here is ordinary, and `belay plugins` gives its reason.
func logSkipped(ctx context.Context, log *slog.Logger, p Probe, goingOn bool) {
	level := slog.LevelDebug
	if goingOn && (p.Plugin == nil || p.Plugin.Description.Installed) {
		level = slog.LevelWarn
	}
	log.Log(ctx, level, "skipped a plugin", "reason", p.Err)
}
