package media

import (
	"cmp"
	"fmt"
	"math"
	"strings"

	"github.com/belay-engine/belay/internal/configjson"
)

const (
	idefics3Placeholder = "<image>"
	// idefics3MaxEdge is where transformers caps a picture, whatever its settings say.
	idefics3MaxEdge = 4096
)

// idefics3 is the processor of Idefics3 and SmolVLM. It scales a picture to a fixed
// longest edge, stretches it to whole square tiles, and adds an overview.
type idefics3 struct {
	settings
	Split      bool `json:"do_image_splitting"`
	TileTokens int  `json:"image_seq_len"`

	longestEdge, tileEdge int
}

func newIdefics3() *idefics3 {
	half := channels{0.5, 0.5, 0.5}
	return &idefics3{settings: newSettings(1, half, half), Split: true, TileTokens: 169, longestEdge: 4 * 364, tileEdge: 364}
}

func (f *idefics3) kwargs() []string { return []string{"size", "do_image_splitting"} }

func (f *idefics3) read(object []byte) error {
	var sizes struct {
		Size edges `json:"size"`
		Tile edges `json:"max_image_size"`
	}
	return cmp.Or(configjson.Unmarshal(object, f), configjson.Unmarshal(object, &sizes),
		sizes.Size.assign("size", map[string]*int{"longest_edge": &f.longestEdge}),
		sizes.Tile.assign("max_image_size", map[string]*int{"longest_edge": &f.tileEdge}))
}

func (f *idefics3) processor() (*Processor, error) {
	if err := cmp.Or(within("size's longest_edge", f.longestEdge, maxSide), within("max_image_size's longest_edge", f.tileEdge, idefics3MaxEdge)); err != nil {
		return nil, err
	}
	across := int(math.Sqrt(float64(max(f.TileTokens, 1))))
	if across*across != f.TileTokens || f.tileEdge%across != 0 {
		return nil, fmt.Errorf("image_seq_len is %d, which does not divide a tile of %d pixels a side into squares", f.TileTokens, f.tileEdge)
	}
	return &Processor{Placeholder: idefics3Placeholder, TokenSide: f.tileEdge / across, MaxPixels: f.tileEdge * f.tileEdge, layout: f.layout}, nil
}

func (f *idefics3) layout(picture size) (layout, error) {
	const border, overview = "<fake_token_around_image>", "<global-img>"
	scaled := fitLongest(picture, f.longestEdge, func(short int) int { return short + short%2 })
	if max(scaled.width, scaled.height) > idefics3MaxEdge {
		scaled = fitLongest(scaled, idefics3MaxEdge, func(short int) int { return short })
	}
	tile := size{f.tileEdge, f.tileEdge}
	grid := tile
	if f.Split {
		wholeTiles := func(edge int) int { return ceilDiv(max(edge, 1), f.tileEdge) * f.tileEdge }
		grid = fitLongest(scaled, wholeTiles(max(scaled.width, scaled.height)), wholeTiles)
	}
	var text strings.Builder
	if grid != tile {
		for row := range grid.height / tile.height {
			for column := range grid.width / tile.width {
				fmt.Fprintf(&text, "%s<row_%d_col_%d>%s", border, row+1, column+1, idefics3Placeholder)
			}
			text.WriteString("\n")
		}
		text.WriteString("\n")
	}
	text.WriteString(border + overview + idefics3Placeholder + border)
	return layout{resizes: []size{scaled, grid}, tile: tile, overview: grid != tile, text: text.String()}, nil
}

// fitLongest scales s to a longest edge, and has round adjust the other. The order of
// the arithmetic is transformers', since its result is truncated.
func fitLongest(s size, longest int, round func(short int) int) size {
	aspect := float64(s.width) / float64(s.height)
	if s.width >= s.height {
		return size{longest, max(round(int(float64(longest)/aspect)), 1)}
	}
	return size{max(round(int(float64(longest)*aspect)), 1), longest}
}
