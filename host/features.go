package host

import (
	"github.com/belay-engine/belay/host/internal/platform"
	"github.com/belay-engine/belay/host/internal/pooling"
	"github.com/belay-engine/belay/plugin"
)

// features is what a checkpoint's files say that it does besides, or in place of,
// turning text into text. The plugin must know before it loads the model.
type features struct {
	pooling pooling.Config
	vision  vision
}

// readFeatures also returns the settings to ask the plugin for, given the user's.
func readFeatures(cfg Config, dirs folders, device plugin.Description, wanted plugin.Config) (f features, _ plugin.Config, err error) {
	wanted = dirs.locate(wanted)
	if f.pooling, err = pooling.Load(dirs.model, cfg.poolingOptions()); err != nil {
		return f, wanted, err
	}
	if f.vision, err = readVision(cfg, device, dirs); err != nil {
		return f, wanted, err
	}
	wanted.Pooling, wanted.MaxImagePixels = f.pooling.Method, f.vision.maxPixels()
	return f, wanted, nil
}

// limitContext shortens a context that the user left open to the texts that the model
// was trained on.
func (f features) limitContext(cfg Config, setup *platform.Setup) {
	if trained := f.pooling.MaxTokens; cfg.MaxModelLen == 0 && trained > 0 {
		setup.Config.MaxModelLen = min(setup.Config.MaxModelLen, trained)
	}
}
