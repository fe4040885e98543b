package host

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/belay-engine/belay/host/internal/media"
	"github.com/belay-engine/belay/plugin"
)

// defaultMaxImages is the most images in a prompt, unless the settings say otherwise.
const defaultMaxImages = 100

// ImageConfig says how an engine treats images. At zero, a model that has a vision tower
// takes those that come as bytes or as data URLs.
type ImageConfig struct {
	// Disable refuses images, and leaves the vision tower unloaded.
	Disable bool
	// MaxPerPrompt is the most images in a prompt; 100 by default.
	MaxPerPrompt int
	// AllowedDomains lists the hosts from which an [Image.URL] may be fetched. An entry
	// without a port allows every port.
	AllowedDomains []string
	// AllowedPath is the folder under which an [Image.URL] may name a file.
	AllowedPath string
	// ProcessorKwargs is a JSON object of settings that replace those of the checkpoint's
	// image processor: "min_pixels", "max_pixels", "size" or "do_image_splitting".
	ProcessorKwargs string
}

// check finds what is wrong whatever the model, so that it does not wait for a download.
func (c ImageConfig) check() error {
	if c.MaxPerPrompt < 0 {
		return errors.New("--limit-mm-per-prompt cannot be negative")
	}
	_, err := media.NewLoader(c.AllowedDomains, c.AllowedPath)
	return cmp.Or(err, checkObject("mm-processor-kwargs", c.ProcessorKwargs))
}

// vision is the host's share of the work on images.
type vision struct {
	// refusal says why the engine takes no images. If it is set, nothing else is.
	refusal   error
	processor *media.Processor
	loader    *media.Loader
	limit     int
}

var errImagesDisabled = errors.New("it runs with --language-model-only, or with an image limit of 0 in --limit-mm-per-prompt")

// readVision reads the checkpoint's image processor. A model whose images cannot be
// served still runs for text, so only a fault in the user's settings is an error.
func readVision(engine Config, device plugin.Description, dirs folders) (vision, error) {
	cfg := engine.Images
	switch {
	case cfg.Disable:
		return vision{refusal: errImagesDisabled}, nil
	case dirs.header != nil:
		return vision{refusal: media.ErrNoProcessor}, nil // A GGUF file has no folder to look in.
	}
	processor, err := media.LoadProcessor(dirs.model, cfg.ProcessorKwargs)
	switch {
	case errors.Is(err, media.ErrKwargs):
		return vision{}, err
	case err != nil:
		return vision{refusal: err}, nil
	case engine.ContentFormat == asString:
		return vision{refusal: errors.New("--chat-template-content-format is string, and an image needs auto")}, nil
	case !slices.Contains(device.Capabilities, plugin.Images):
		return vision{refusal: fmt.Errorf("the %s plugin lacks the capability %q", device.Name, plugin.Images)}, nil
	}
	loader, err := media.NewLoader(cfg.AllowedDomains, cfg.AllowedPath)
	return vision{processor: processor, loader: loader, limit: cmp.Or(cfg.MaxPerPrompt, defaultMaxImages)}, err
}

// maxPixels returns the value of [plugin.Config.MaxImagePixels].
func (v *vision) maxPixels() int {
	if v.refusal != nil {
		return 0
	}
	return v.processor.MaxPixels
}

// settleVision checks the processor against the loaded model and its tokenizer, and
// warns if a model that seems made for images will take none.
func (e *Engine) settleVision() error {
	v, side := &e.features.vision, e.info.Model.ImageTokenSide
	if p := v.processor; p != nil {
		switch id, known := e.text.tokenizer.TokenID(p.Placeholder); {
		case side == 0:
			*v = vision{refusal: fmt.Errorf("the plugin has no vision tower for this %s", e.info.Model.Architecture)}
		case side != p.TokenSide:
			return fmt.Errorf("an image's token is %d pixels wide by the processor's settings, but %d by config.json. "+
				"Use the model's own files, or --language-model-only", p.TokenSide, side)
		case !known || !e.text.tokenizer.IsSpecial(id): // A message could spell any other kind of token.
			*v = vision{refusal: fmt.Errorf("the tokenizer has no special token %s", p.Placeholder)}
		}
	}
	expected := errors.Is(v.refusal, errImagesDisabled) || errors.Is(v.refusal, media.ErrNoProcessor) && e.cfg.Images.ProcessorKwargs == ""
	if v.refusal != nil && !expected {
		e.cfg.Logger.Warn("the model will take no images", "why", v.refusal)
	}
	e.info.MaxImages = v.limit
	return nil
}
