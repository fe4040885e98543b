package main

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/belay-engine/belay/host"
)

// engineFlags take vLLM's names. A number left at zero is the platform's to decide.
type engineFlags struct {
	Device   string `default:"auto" help:"auto, cpu, ascend (or npu), or another plugin's name."`
	Revision string `placeholder:"REF" help:"Branch, tag or commit of a hub model (default: main)."`
	DType    string `name:"dtype" default:"auto" help:"auto, bfloat16, float16 or float32."`

	MaxModelLen          size     `placeholder:"N" help:"Most tokens in a request, prompt and output together (default: the model's). 32k is 32000, 32K is 32768."`
	MaxNumSeqs           size     `placeholder:"N" help:"Most requests in a step (default: 256)."`
	MaxNumBatchedTokens  size     `placeholder:"N" help:"Most tokens in a step (default: 2048)."`
	BlockSize            size     `placeholder:"N" help:"Tokens in a KV block (default: the platform's)."`
	NumGPUBlocksOverride size     `name:"num-gpu-blocks-override" placeholder:"N" help:"Size of the KV pool in blocks."`
	KVCacheMemoryBytes   size     `name:"kv-cache-memory-bytes" placeholder:"BYTES" help:"Size of the KV pool in bytes, such as 4G."`
	GPUMemoryUtilization *float64 `name:"gpu-memory-utilization" placeholder:"SHARE" help:"Share of the device's memory for weights, activations and KV pool (default: 0.9)."`

	EnablePrefixCaching  bool   `negatable:"" default:"true" help:"Reuse the KV blocks of a prefix that has been seen (default: on)."`
	EnableChunkedPrefill bool   `negatable:"" default:"true" help:"Compute long prompts over several steps (default: on)."`
	EnforceEager         bool   `negatable:"" help:"Never capture graphs."`
	Threads              size   `placeholder:"N" help:"Compute threads on the CPU (default: the usable cores)."`
	CompilationConfig    string `placeholder:"JSON" help:"Graph settings for the platform."`
	AdditionalConfig     string `placeholder:"JSON" help:"Further settings for the platform."`
	MaxLogprobs          size   `placeholder:"N" help:"Most alternatives that a request may ask logprobs of (default: 20)."`

	StepTimeout  duration    `default:"60s" help:"Time after which a decode step counts as a hang; larger steps get more."`
	Plugins      pluginFlags `embed:""`
	PluginAttach string      `placeholder:"ADDRESS" env:"BELAY_PLUGIN_ATTACH" help:"Use a plugin that was started by hand with --debug."`
}

type pluginFlags struct {
	PluginDir      []string `placeholder:"DIR" sep:"none" help:"Folder to search for belay-platform-<name>, before BELAY_PLUGIN_PATH and this program's own."`
	PluginRevision int      `placeholder:"N" help:"Host API revision to use (default: the highest in common)."`
	PluginSHA256   string   `name:"plugin-sha256" placeholder:"HEX" help:"Run only a plugin file with this checksum."`
}

func (f engineFlags) config(model string, log *slog.Logger, con console) (host.Config, error) {
	plugins, err := f.Plugins.config()
	if err != nil {
		return host.Config{}, err
	}
	plugins.Attach = f.PluginAttach
	if f.GPUMemoryUtilization != nil && *f.GPUMemoryUtilization == 0 {
		return host.Config{}, errors.New("--gpu-memory-utilization is 0, but must be above 0 and at most 1")
	}
	return host.Config{
		Model:                 model,
		Revision:              f.Revision,
		Device:                f.Device,
		Plugins:               plugins,
		DType:                 f.DType,
		MaxModelLen:           int(f.MaxModelLen),
		MaxNumSeqs:            int(f.MaxNumSeqs),
		MaxNumBatchedTokens:   int(f.MaxNumBatchedTokens),
		BlockSize:             int(f.BlockSize),
		NumBlocks:             int(f.NumGPUBlocksOverride),
		KVCacheBytes:          int64(f.KVCacheMemoryBytes),
		MemoryUtilization:     *cmp.Or(f.GPUMemoryUtilization, new(0.0)),
		DisablePrefixCaching:  !f.EnablePrefixCaching,
		DisableChunkedPrefill: !f.EnableChunkedPrefill,
		Threads:               int(f.Threads),
		EnforceEager:          f.EnforceEager,
		CompilationConfig:     f.CompilationConfig,
		AdditionalConfig:      f.AdditionalConfig,
		MaxLogprobs:           int(f.MaxLogprobs),
		StepTimeout:           time.Duration(f.StepTimeout),
		Logger:                log,
		Progress:              con.err,
	}, nil
}

func (f pluginFlags) config() (host.PluginConfig, error) {
	self, err := os.Executable()
	if err != nil {
		return host.PluginConfig{}, fmt.Errorf("cannot find this program, which is also the CPU plugin: %w", err)
	}
	return host.PluginConfig{Dirs: f.PluginDir, CPUCommand: []string{self, cpuPluginArg}, Revision: f.PluginRevision, SHA256: f.PluginSHA256}, nil
}

// size is a positive whole number, with vLLM's suffixes: k, m, g and t are
// powers of 1000, and K, M, G and T of 1024. "auto" leaves it at zero.
type size int64

func (s *size) UnmarshalText(text []byte) error {
	digits, unit := string(text), 1.0
	if digits == "auto" {
		*s = 0
		return nil
	}
	if last := len(digits) - 1; last > 0 {
		if i := strings.IndexByte("kmgt", digits[last]); i >= 0 {
			digits, unit = digits[:last], math.Pow(1000, float64(i+1))
		} else if i := strings.IndexByte("KMGT", digits[last]); i >= 0 {
			digits, unit = digits[:last], math.Pow(1024, float64(i+1))
		}
	}
	number, err := strconv.ParseFloat(digits, 64)
	value := math.Round(number * unit)
	if err != nil || !(value >= 1 && value <= 1<<53) || unit == 1 && value != number {
		return fmt.Errorf("expected a whole number above 0, such as 4096, 32k or 4G, but got %q", text)
	}
	*s = size(value)
	return nil
}

// duration is a positive time, such as "90s" or "2m", or a number of seconds.
type duration time.Duration

func (d *duration) UnmarshalText(text []byte) error {
	value, err := time.ParseDuration(string(text))
	if err != nil {
		value, err = time.ParseDuration(string(text) + "s")
	}
	if err != nil || value <= 0 {
		return fmt.Errorf("expected a time above 0, such as 30s or 2m, but got %q", text)
	}
	*d = duration(value)
	return nil
}
