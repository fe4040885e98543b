// Command belay-platform-example is a whole platform plugin in plain Go, for a
// vendor to start from. See docs/plugins.md.
package main

import (
	"strconv"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/server"
	"github.com/belay-engine/belay/worker"
	"github.com/belay-engine/belay/worker/nn"
)

func main() { server.Main(newPlatform()) }

func newPlatform() plugin.Platform {
	return worker.New(worker.Registration[*dev]{
		Names: plugin.Parts{
			Platform: "ExamplePlatform", ModelRunner: "ModelRunner",
			AttentionBackend: "ExampleAttentionBackend", BatchAdapter: "ExampleAdapter",
		},
		Platform:     platform{},
		NewAttention: newBackend,
		NewAdapter:   newAdapter,
		// The backend's reference keeps to a window. Other kinds of attention run in plain Go.
		AttentionFeatures: []attention.Feature{attention.SlidingWindow},
		Architectures:     []nn.Architecture{{Class: "Olmo2ForCausalLM", ModelType: "olmo2", Describe: olmo2}},
		// Without NewExecutor, the common model runner runs every step eagerly.
	})
}

// memoryBytes is the size that the device claims. A real one asks its driver.
const memoryBytes = 2 << 30

type platform struct{}

// Describe is where a real platform loads its driver. If that fails it lists no
// device, and says why in Unavailable.
func (platform) Describe() plugin.Description {
	return plugin.Description{
		Name:    "example",
		Version: "1.0.0",
		Devices: []plugin.Device{{Name: "plain Go", MemoryBytes: memoryBytes}},
		DTypes:  []plugin.DType{plugin.Float32},
		// Every row is summed on its own, in a fixed order.
		Capabilities: []plugin.Capability{plugin.BatchInvariant},
	}
}

// Configure may change any setting, and gives the reason. It may also refuse the
// model, before a weight is read.
func (platform) Configure(cfg *plugin.Config, _ worker.ModelShape) ([]plugin.Change, error) {
	if cfg.Threads <= 1 {
		return nil, nil
	}
	change := plugin.Change{Setting: "threads", Old: strconv.Itoa(cfg.Threads), New: "1", Reason: "the example has one thread"}
	cfg.Threads = 1
	return []plugin.Change{change}, nil
}

func (platform) Open(plugin.Config) (*dev, error) { return &dev{}, nil }
