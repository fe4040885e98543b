package profile

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/configjson"
)

// Config is vLLM's --profiler-config, as far as it means something here.
type Config struct {
	// Profiler is "torch", or empty for none.
	Profiler string `json:"profiler"`
	// Dir is the folder for the traces. [ParseConfig] makes it absolute.
	Dir  string `json:"torch_profiler_dir"`
	Gzip bool   `json:"torch_profiler_use_gzip"`
	// A trace leaves out the first DelaySteps steps, and has at most MaxSteps unless that is zero.
	DelaySteps int `json:"delay_iterations"`
	MaxSteps   int `json:"max_iterations"`
	// These two turn on PyTorch's schedule, and must be zero.
	Wait   int `json:"wait_iterations"`
	WarmUp int `json:"warmup_iterations"`
}

// meaningless lists the keys that ask for what only PyTorch has: operators, tensors and stacks.
func meaningless() []string {
	return []string{
		"torch_profiler_with_stack", "torch_profiler_with_flops", "torch_profiler_with_memory", "torch_profiler_record_shapes",
		"torch_profiler_dump_cuda_time_total", "torch_profiler_activities", "detailed_trace_annotation", "capture_torch_profiler",
		"ignore_frontend", "active_iterations",
	}
}

// ParseConfig reads a JSON object, and also returns those of its keys that have no meaning.
func ParseConfig(object string) (cfg Config, ignored []string, err error) {
	var members map[string]json.RawMessage
	if err := configjson.Unmarshal([]byte(object), &members); err != nil {
		return cfg, nil, err
	}
	for _, key := range slices.Sorted(maps.Keys(members)) {
		if slices.Contains(meaningless(), key) {
			ignored = append(ignored, key)
			delete(members, key)
		}
	}
	rest, _ := json.Marshal(members) // It was just read.
	cfg.Gzip = true
	if err := configjson.Unmarshal(rest, &cfg); err != nil {
		return cfg, nil, err
	}
	if err := cfg.check(); err != nil {
		return cfg, nil, err
	}
	if err := configjson.UnmarshalKnown(rest, new(Config)); err != nil || cfg.Dir == "" {
		return cfg, ignored, err
	}
	if cfg.Dir == "~" || strings.HasPrefix(cfg.Dir, "~/") {
		home, err := os.UserHomeDir()
		if err != nil {
			return cfg, nil, err
		}
		cfg.Dir = home + cfg.Dir[1:]
	}
	cfg.Dir, err = filepath.Abs(cfg.Dir)
	return cfg, ignored, err
}

func (c Config) check() error {
	switch {
	case c.Profiler != "" && c.Profiler != "torch":
		return fmt.Errorf(`profiler is %q, but Belay has only "torch", which writes a trace of the steps`, c.Profiler)
	case (c.Profiler == "") != (c.Dir == ""):
		return errors.New(`profiler "torch" and torch_profiler_dir must be given together`)
	case strings.Contains(c.Dir, "://"):
		return errors.New("torch_profiler_dir must be a local folder, not a URL")
	case c.DelaySteps < 0 || c.MaxSteps < 0 || c.MaxSteps > maxSteps:
		return fmt.Errorf("delay_iterations is %d and max_iterations is %d, but they cannot be negative, and a trace holds at most %d steps", c.DelaySteps, c.MaxSteps, maxSteps)
	case c.Wait != 0 || c.WarmUp != 0:
		return errors.New("wait_iterations and warmup_iterations are for PyTorch's schedule; use delay_iterations and max_iterations")
	}
	return nil
}
