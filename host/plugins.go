package host

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"

	"github.com/belay-engine/belay/host/internal/platform"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/client"
)

// cpuPlatform is the platform that "auto" falls back to.
const cpuPlatform = "cpu"

// PluginConfig says where plugins are, and which to trust.
//
// A plugin is an executable called belay-platform-<name>. The host looks in
// Dirs, then in the folders of BELAY_PLUGIN_PATH, then at CPUCommand, then
// beside its own executable, and takes the first usable one of a name.
type PluginConfig struct {
	// Dirs are the folders to search first.
	Dirs []string
	// CPUCommand is the path and arguments of a CPU plugin, for a program that
	// carries one.
	CPUCommand []string
	// Revision pins the host API revision. By default the highest that both
	// sides speak is used.
	Revision int
	// SHA256 is the only checksum, in hex, that a plugin's file may have.
	SHA256 string
	// Attach is the address that a plugin started with --debug printed. The
	// host then uses that process, and starts none.
	Attach string
}

// PluginInfo describes one plugin that the host found.
type PluginInfo struct {
	// Name is the plugin's value for [Config.Device].
	Name string
	// Path and Args are the command that starts it.
	Path string
	Args []string
	// Revisions lists the host API revisions that it serves.
	Revisions []int
	// Description is zero if the plugin did not start.
	Description plugin.Description
	// Err says why the plugin cannot be used, and is nil if it can.
	Err error
}

// Plugins starts every plugin that it finds, for long enough to ask what it
// offers, and lists them in order of precedence. logger may be nil.
func Plugins(ctx context.Context, cfg PluginConfig, logger *slog.Logger) ([]PluginInfo, error) {
	if logger == nil {
		logger = slog.New(slog.DiscardHandler)
	}
	options, err := cfg.options(logger)
	if err != nil {
		return nil, err
	}
	candidates, _ := cfg.find(logger)
	var infos []PluginInfo
	for _, probe := range platform.Survey(ctx, candidates, options) {
		info := PluginInfo{Name: probe.Candidate.Name, Path: probe.Candidate.Path, Args: probe.Candidate.Args, Err: probe.Err}
		if probe.Plugin != nil {
			info.Revisions, info.Description = probe.Plugin.PluginRevisions(), probe.Plugin.Description
		}
		probe.Close()
		infos = append(infos, info)
	}
	return infos, ctx.Err()
}

// start starts the plugin for a device, and says why it is the one.
func (c PluginConfig) start(ctx context.Context, device string, log *slog.Logger) (p *platform.Plugin, why string, err error) {
	options, err := c.options(log)
	if err != nil {
		return nil, "", err
	}
	switch device {
	case "auto":
		device = ""
	case "npu":
		device = "ascend"
	}
	if c.Attach != "" {
		p, err = platform.Attached(ctx, device, options)
		return p, "attached to a running plugin", err
	}
	candidates, searched := c.find(log)
	if device == "" {
		return platform.Auto(ctx, cpuPlatform, candidates, options)
	}
	p, err = platform.Named(ctx, device, candidates, searched, options)
	return p, "it was asked for", err
}

func (c PluginConfig) options(log *slog.Logger) (client.Options, error) {
	options := client.Options{SHA256: c.SHA256, Attach: c.Attach, Logger: log}
	if c.Revision != 0 {
		if !slices.Contains(client.Revisions(), c.Revision) {
			return options, fmt.Errorf("--plugin-revision is %d, but this host speaks %v", c.Revision, client.Revisions())
		}
		options.Revisions = []int{c.Revision}
	}
	return options, nil
}

// find lists the candidates in order of precedence, and the folders searched.
func (c PluginConfig) find(log *slog.Logger) (candidates []client.Candidate, searched []string) {
	search := func(dirs ...string) {
		for _, dir := range dirs {
			abs, err := filepath.Abs(dir)
			if dir == "" || err != nil || slices.Contains(searched, abs) {
				continue
			}
			searched = append(searched, abs)
			found, err := client.Find([]string{abs})
			if err != nil {
				log.Warn("cannot search for plugins", "error", err)
			}
			candidates = append(candidates, found...)
		}
	}
	search(c.Dirs...)
	search(filepath.SplitList(os.Getenv("BELAY_PLUGIN_PATH"))...)
	if len(c.CPUCommand) > 0 {
		candidates = append(candidates, client.Candidate{Name: cpuPlatform, Path: c.CPUCommand[0], Args: c.CPUCommand[1:]})
	}
	if self, err := os.Executable(); err == nil {
		search(filepath.Dir(self))
	}
	return candidates, searched
}
