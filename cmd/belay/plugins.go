package main

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/plugin"
)

type pluginsCmd struct {
	JSON    bool        `name:"json" help:"Print a JSON array."`
	Plugins pluginFlags `embed:""`
	Log     logFlags    `embed:""`
}

// pluginEntry is the form of --json. Its lists are never null.
type pluginEntry struct {
	Name          string              `json:"name"`
	Path          string              `json:"path"`
	Usable        bool                `json:"usable"`
	Error         string              `json:"error,omitempty"`
	Version       string              `json:"version"`
	Revisions     []int               `json:"revisions"`
	Parts         partsEntry          `json:"parts"`
	Devices       []deviceEntry       `json:"devices"`
	DTypes        []plugin.DType      `json:"dtypes"`
	Architectures []string            `json:"architectures"`
	Capabilities  []plugin.Capability `json:"capabilities"`
}

type partsEntry struct {
	Platform         string `json:"platform"`
	ModelRunner      string `json:"model_runner"`
	AttentionBackend string `json:"attention_backend"`
	BatchAdapter     string `json:"input_batch_adapter"`
}

type deviceEntry struct {
	Name        string `json:"name"`
	MemoryBytes int64  `json:"memory_bytes"`
	Simulated   bool   `json:"simulated"`
}

func (c *pluginsCmd) Run(con console) error {
	ctx, stop := untilSignal()
	defer stop()
	cfg, err := c.Plugins.config()
	if err != nil {
		return err
	}
	infos, err := host.Plugins(ctx, cfg, c.Log.logger(con.err))
	if err != nil {
		return err
	}
	entries := make([]pluginEntry, len(infos))
	for i, info := range infos {
		entries[i] = newPluginEntry(info)
	}
	if c.JSON {
		encoder := json.NewEncoder(con.out)
		encoder.SetEscapeHTML(false)
		encoder.SetIndent("", "  ")
		return encoder.Encode(entries)
	}
	for _, entry := range entries {
		if _, err := fmt.Fprintln(con.out, entry); err != nil {
			return err
		}
	}
	return nil
}

func newPluginEntry(info host.PluginInfo) pluginEntry {
	d := info.Description
	entry := pluginEntry{
		Name:          info.Name,
		Path:          info.Path,
		Usable:        info.Err == nil,
		Version:       d.Version,
		Revisions:     append([]int{}, info.Revisions...),
		Parts:         partsEntry(d.Parts),
		Devices:       []deviceEntry{},
		DTypes:        append([]plugin.DType{}, d.DTypes...),
		Architectures: append([]string{}, d.Architectures...),
		Capabilities:  append([]plugin.Capability{}, d.Capabilities...),
	}
	if info.Err != nil {
		entry.Error = info.Err.Error()
	}
	for _, device := range d.Devices {
		entry.Devices = append(entry.Devices, deviceEntry(device))
	}
	return entry
}

func (e pluginEntry) String() string {
	var text strings.Builder
	text.WriteString(e.Name + "\n")
	row := func(label, value string) {
		if value != "" {
			fmt.Fprintf(&text, "  %-20s%s\n", label, value)
		}
	}
	row("path", e.Path)
	row("unusable", e.Error)
	row("version", e.Version)
	row("revisions", join(e.Revisions))
	row("platform", e.Parts.Platform)
	row("model runner", e.Parts.ModelRunner)
	row("attention backend", e.Parts.AttentionBackend)
	row("InputBatch adapter", e.Parts.BatchAdapter)
	for i, device := range e.Devices {
		row(fmt.Sprintf("device %d", i), device.String())
	}
	row("dtypes", join(e.DTypes))
	row("architectures", join(e.Architectures))
	row("capabilities", join(e.Capabilities))
	return text.String()
}

func (d deviceEntry) String() string {
	text := d.Name
	if d.Simulated && !strings.Contains(text, "simulated") {
		text += " (simulated)"
	}
	if d.MemoryBytes > 0 {
		text += fmt.Sprintf(", %.1f GiB", float64(d.MemoryBytes)/(1<<30))
	}
	return text
}
