package media

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/belay-engine/belay/internal/configjson"
)

var (
	// ErrNoProcessor is the error of a checkpoint that says nothing of images.
	ErrNoProcessor = errors.New("the checkpoint has no image processor (preprocessor_config.json or processor_config.json)")
	// ErrKwargs marks an error that is not the checkpoint's own.
	ErrKwargs = errors.New("--mm-processor-kwargs")
)

// family is a kind of processor: the settings of its own, with transformers' defaults.
type family interface {
	// shared returns the settings that every family has.
	shared() *settings
	// kwargs lists the settings that --mm-processor-kwargs may change.
	kwargs() []string
	// read takes the settings that a JSON object has, over those so far.
	read(object []byte) error
	// processor checks the settings, and fills in the family's part of a Processor.
	processor() (*Processor, error)
}

// familyOf returns the family of a class in transformers, or nil. Its image processor
// and its processor begin alike, and version 4 ends some with "Fast".
func familyOf(class string) family {
	name, _, _ := strings.Cut(class, "Processor")
	switch strings.TrimSuffix(name, "Image") {
	case "Idefics3", "SmolVLM":
		return newIdefics3()
	case "Qwen2VL", "Qwen2_5_VL", "Qwen3VL":
		return newQwenVL()
	}
	return nil
}

// LoadProcessor reads the processor of the checkpoint in dir. kwargs is a JSON object
// of settings that replace the checkpoint's, or empty.
func LoadProcessor(dir, kwargs string) (*Processor, error) {
	// Version 5 of transformers nests in the first file what version 4 puts in the second.
	var outer struct {
		Class string           `json:"processor_class"`
		Image *json.RawMessage `json:"image_processor"`
	}
	path := filepath.Join(dir, "processor_config.json")
	whole, err := readJSON(path, &outer)
	if err != nil {
		return nil, err
	}
	var image json.RawMessage
	if outer.Image != nil {
		image = *outer.Image
	} else {
		path = filepath.Join(dir, "preprocessor_config.json")
		if _, err := readJSON(path, &image); err != nil {
			return nil, err
		}
	}
	if image == nil {
		return nil, ErrNoProcessor
	}
	f, err := readFamily(image, whole, outer.Class)
	var p *Processor
	if err == nil {
		p, err = build(f)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if kwargs == "" {
		return p, nil
	}
	if p, err = override(f, []byte(kwargs)); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrKwargs, err)
	}
	return p, nil
}

// readJSON decodes a file into v and returns its bytes, or does nothing if it is missing.
func readJSON(path string, v any) ([]byte, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	if err := configjson.Unmarshal(data, v); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return data, nil
}

// readFamily reads the image processor's settings, and then those of the processor
// round it, if there are any.
func readFamily(image, outer []byte, outerClass string) (family, error) {
	var names struct {
		Image     string `json:"image_processor_type"`
		Processor string `json:"processor_class"`
	}
	if err := configjson.Unmarshal(image, &names); err != nil {
		return nil, err
	}
	class := cmp.Or(names.Image, names.Processor, outerClass)
	f := familyOf(class)
	if f == nil {
		return nil, fmt.Errorf("image_processor_type is %q, but only those of Idefics3, SmolVLM and Qwen-VL are supported", class)
	}
	if err := f.read(image); err != nil || outer == nil {
		return f, err
	}
	return f, f.read(outer)
}

func override(f family, kwargs []byte) (*Processor, error) {
	var given map[string]json.RawMessage
	if err := configjson.Unmarshal(kwargs, &given); err != nil {
		return nil, err
	}
	for _, key := range slices.Sorted(maps.Keys(given)) {
		if !slices.Contains(f.kwargs(), key) {
			return nil, fmt.Errorf("%q is not supported: this model's processor takes %s", key, strings.Join(f.kwargs(), ", "))
		}
	}
	if err := f.read(kwargs); err != nil {
		return nil, err
	}
	return build(f)
}

// settings are those of every image processor in transformers that change its result.
type settings struct {
	Resize     bool     `json:"do_resize"`
	Resample   int      `json:"resample"`
	CenterCrop bool     `json:"do_center_crop"`
	Rescale    bool     `json:"do_rescale"`
	Factor     float64  `json:"rescale_factor"`
	Normalize  bool     `json:"do_normalize"`
	Mean       channels `json:"image_mean"`
	Std        channels `json:"image_std"`
}

func newSettings(resample int, mean, std channels) settings {
	return settings{Resize: true, Resample: resample, Rescale: true, Factor: 1.0 / 255, Normalize: true, Mean: mean, Std: std}
}

func (s *settings) shared() *settings { return s }

// channels has a value for red, green and blue. A file may give one for all.
type channels [3]float32

func (c *channels) UnmarshalJSON(data []byte) error {
	var list []float32
	var one float32
	switch {
	case string(data) == "null":
	case json.Unmarshal(data, &one) == nil:
		*c = channels{one, one, one}
	case json.Unmarshal(data, &list) == nil && len(list) == len(c):
		*c = channels(list)
	default:
		return errors.New("image_mean and image_std must each be a number, or a list of three")
	}
	return nil
}

func build(f family) (*Processor, error) {
	s := *f.shared()
	if !s.Rescale {
		s.Factor = 1
	}
	if !s.Normalize {
		s.Mean, s.Std = channels{}, channels{1, 1, 1}
	}
	filter, known := filterOf(s.Resample)
	switch {
	case !s.Resize:
		return nil, errors.New("do_resize is false, which is not supported")
	case s.CenterCrop:
		return nil, errors.New("do_center_crop is true, which is not supported")
	case !known:
		return nil, fmt.Errorf("resample is %d, but only 1 (Lanczos), 2 (bilinear) and 3 (bicubic) are supported", s.Resample)
	case s.Factor <= 0 || slices.Min(s.Std[:]) <= 0:
		return nil, fmt.Errorf("rescale_factor is %v and image_std is %v, but they must be above 0", s.Factor, s.Std)
	}
	p, err := f.processor()
	if err != nil {
		return nil, err
	}
	p.filter = filter
	for i := range p.mean {
		p.mean[i], p.std[i] = s.Mean[i]*float32(1/s.Factor), s.Std[i]*float32(1/s.Factor)
	}
	return p, nil
}

// edges is a setting such as "size": numbers by name, of which some may be null.
type edges map[string]*int

// assign stores the numbers of the setting with that name. It refuses one that has no target.
func (e edges) assign(setting string, targets map[string]*int) error {
	for _, key := range slices.Sorted(maps.Keys(e)) {
		switch {
		case e[key] == nil:
		case targets[key] == nil:
			return fmt.Errorf("%s has %q, but only %s is supported", setting, key, strings.Join(slices.Sorted(maps.Keys(targets)), " or "))
		default:
			*targets[key] = *e[key]
		}
	}
	return nil
}

// within returns an error unless a setting is from 1 to most.
func within(setting string, value, most int) error {
	if value < 1 || value > most {
		return fmt.Errorf("%s is %d, but must be from 1 to %d", setting, value, most)
	}
	return nil
}
