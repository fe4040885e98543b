package media

import (
	"cmp"
	"fmt"
	"math"

	"github.com/belay-engine/belay/internal/configjson"
)

const (
	qwenPlaceholder = "<|image_pad|>"
	// qwenMaxAspect is the most times that one side may be as long as the other.
	qwenMaxAspect = 200
)

// qwenVL is the processor of Qwen2.5-VL, Qwen3-VL and Qwen3.5. It keeps a picture whole
// and near its own size, with sides that are whole tokens and an area within bounds.
type qwenVL struct {
	settings
	Patch     int `json:"patch_size"`
	Merge     int `json:"merge_size"`
	MinPixels int `json:"min_pixels"`
	MaxPixels int `json:"max_pixels"`
}

func newQwenVL() *qwenVL {
	clip := newSettings(3, channels{0.48145466, 0.4578275, 0.40821073}, channels{0.26862954, 0.26130258, 0.27577711})
	return &qwenVL{settings: clip, Patch: 14, Merge: 2, MinPixels: 56 * 56, MaxPixels: 28 * 28 * 1280}
}

func (f *qwenVL) kwargs() []string { return []string{"min_pixels", "max_pixels", "size"} }

// read lets min_pixels and max_pixels win over size, whose "edges" are areas too.
func (f *qwenVL) read(object []byte) error {
	var sizes struct {
		Size edges `json:"size"`
	}
	bounds := map[string]*int{"shortest_edge": &f.MinPixels, "longest_edge": &f.MaxPixels, "min_pixels": &f.MinPixels, "max_pixels": &f.MaxPixels}
	return cmp.Or(configjson.Unmarshal(object, &sizes), sizes.Size.assign("size", bounds), configjson.Unmarshal(object, f))
}

func (f *qwenVL) processor() (*Processor, error) {
	if err := cmp.Or(within("patch_size", f.Patch, 256), within("merge_size", f.Merge, 16),
		within("min_pixels", f.MinPixels, maxPixels), within("max_pixels", f.MaxPixels, maxPixels)); err != nil {
		return nil, err
	}
	// A picture can pass max_pixels in two ways: a thin one is still a token thick, and
	// both sides of a small one are rounded up.
	side, root := float64(f.Patch*f.Merge), math.Sqrt(qwenMaxAspect)
	thin := side * math.Sqrt(float64(f.MaxPixels)) * root
	small := (math.Sqrt(float64(f.MinPixels))*root + side) * (math.Sqrt(float64(f.MinPixels))/root + side)
	most := max(f.MaxPixels, int(math.Ceil(thin)), int(math.Ceil(small)))
	return &Processor{Placeholder: qwenPlaceholder, TokenSide: int(side), MaxPixels: most, layout: f.layout}, nil
}

// layout is transformers' smart_resize.
func (f *qwenVL) layout(picture size) (layout, error) {
	if max(picture.width, picture.height) > qwenMaxAspect*min(picture.width, picture.height) {
		return layout{}, fmt.Errorf("it is %d x %d pixels, but for this model one side may be at most %d times the other", picture.width, picture.height, qwenMaxAspect)
	}
	side, area := float64(f.Patch*f.Merge), float64(picture.pixels())
	inTokens := func(tokens func(edge float64) float64) size {
		return size{int(tokens(float64(picture.width)) * side), int(tokens(float64(picture.height)) * side)}
	}
	to := inTokens(func(edge float64) float64 { return math.RoundToEven(edge / side) })
	if to.pixels() > f.MaxPixels {
		shrink := math.Sqrt(area / float64(f.MaxPixels))
		to = inTokens(func(edge float64) float64 { return max(math.Floor(edge/shrink/side), 1) })
	} else if to.pixels() < f.MinPixels {
		grow := math.Sqrt(float64(f.MinPixels) / area)
		to = inTokens(func(edge float64) float64 { return math.Ceil(edge * grow / side) })
	}
	return layout{resizes: []size{to}, tile: to, text: qwenPlaceholder}, nil
}
