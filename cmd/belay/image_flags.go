package main

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"

	"github.com/belay-engine/belay/host"
)

type imageFlags struct {
	LimitMMPerPrompt      string   `name:"limit-mm-per-prompt" placeholder:"JSON" help:"Most images in a prompt, as {\"image\":4} or image=4 (default: 100). With 0, the vision tower is not loaded."`
	LanguageModelOnly     bool     `negatable:"" help:"Take no images, and leave the vision tower unloaded."`
	MMProcessorKwargs     string   `name:"mm-processor-kwargs" placeholder:"JSON" help:"Settings that replace those of the image processor: min_pixels, max_pixels, size or do_image_splitting."`
	AllowedMediaDomains   []string `nargs:"+" sep:"none" placeholder:"HOST" help:"Hosts from which a request's images may be fetched (default: none)."`
	AllowedLocalMediaPath string   `placeholder:"DIR" help:"Folder under which a request's images may be read, by file: URLs (default: none)."`
}

func (f imageFlags) apply(cfg *host.ImageConfig) error {
	*cfg = host.ImageConfig{
		Disable: f.LanguageModelOnly, ProcessorKwargs: f.MMProcessorKwargs,
		AllowedDomains: f.AllowedMediaDomains, AllowedPath: f.AllowedLocalMediaPath,
	}
	limits, err := readLimits(f.LimitMMPerPrompt)
	if err != nil {
		return fmt.Errorf("--limit-mm-per-prompt %w", err)
	}
	for _, kind := range slices.Sorted(maps.Keys(limits)) {
		switch count, err := strconv.Atoi(strings.TrimSpace(limits[kind])); {
		case kind != "image" && kind != "video" && kind != "audio":
			return fmt.Errorf("--limit-mm-per-prompt has %q, which is not image, video or audio", kind)
		case err != nil || count < 0:
			return fmt.Errorf("--limit-mm-per-prompt gives %s the limit %s, but it must be a whole number, 0 or more", kind, limits[kind])
		case kind == "image":
			cfg.MaxPerPrompt, cfg.Disable = count, cfg.Disable || count == 0
		case count > 0 && !f.LanguageModelOnly:
			return fmt.Errorf("--limit-mm-per-prompt allows %[1]s, but Belay reads no %[1]s: set it to 0, or leave it out", kind)
		}
	}
	return nil
}

// readLimits returns each kind's limit as it is spelled in {"image": 1}, in
// {"image": {"count": 1}}, or in the older image=1,video=0.
func readLimits(text string) (map[string]string, error) {
	limits := map[string]string{}
	if object := gjson.Parse(text); text == "" || gjson.Valid(text) && object.IsObject() {
		for kind, limit := range object.Map() {
			if limit.IsObject() {
				if len(limit.Map()) != 1 || !limit.Get("count").Exists() {
					return nil, fmt.Errorf("takes only a count for %s. Bound an image's size with --mm-processor-kwargs", kind)
				}
				limit = limit.Get("count")
			}
			limits[kind] = limit.Raw
		}
		return limits, nil
	}
	for pair := range strings.SplitSeq(text, ",") {
		kind, limit, found := strings.Cut(pair, "=")
		if !found {
			return nil, errors.New(`must be a JSON object, such as {"image": 4}, or have the form image=4`)
		}
		limits[strings.TrimSpace(kind)] = limit
	}
	return limits, nil
}
