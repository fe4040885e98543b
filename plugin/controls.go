package plugin

// Controls change a worker between steps. They travel with a [Step], since the
// step stream holds the device.
type Controls struct {
	// UnloadAdapters lists adapters that no new request will name. Those that the worker
	// knows keep theirs. An unknown id is ignored.
	UnloadAdapters []AdapterID
	// LoadAdapters lists adapters for the worker to check and keep. If one does not
	// fit the model, the step is refused with the reason. They need [LoRA].
	LoadAdapters []Adapter
}

// Empty reports whether the controls change nothing.
func (c *Controls) Empty() bool { return len(c.UnloadAdapters) == 0 && len(c.LoadAdapters) == 0 }

// AdapterID names a loaded adapter. Zero stands for the base model.
type AdapterID uint64

// Adapter is a LoRA adapter, as PEFT saves it. Nobody may change its bytes.
type Adapter struct {
	ID AdapterID
	// Config and Weights hold adapter_config.json and adapter_model.safetensors.
	Config, Weights []byte
}
