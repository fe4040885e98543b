package media

import (
	"context"
	"crypto/sha256"
	"fmt"
	"time"

	"github.com/belay-engine/belay/host/internal/budget"
	"github.com/belay-engine/belay/plugin"
)

// Processor prepares images as a checkpoint's processor in transformers does. It is
// safe for concurrent use.
type Processor struct {
	// Placeholder spells the token that a chat template writes for an image, and that
	// then fills each tile's run.
	Placeholder string
	// TokenSide is the side, in pixels, of the square that one token stands for.
	TokenSide int
	// MaxPixels bounds a tile.
	MaxPixels int

	layout    func(size) (layout, error)
	filter    filter
	mean, std [3]float32
}

// layout is what a family of processors does with a picture of some size.
type layout struct {
	// resizes lists the sizes that the picture takes, one after the other.
	resizes []size
	// tile is the size of the pieces into which the last is cut, row by row.
	tile size
	// overview adds one more tile: all of the last, shrunk.
	overview bool
	// text replaces the template's placeholder. It has one placeholder for each tile.
	text string
}

// Plan is what will become of one image.
type Plan struct {
	layout
	processor *Processor
	file      *File
}

// Plan decides an image's tiles from its header.
func (p *Processor) Plan(f *File) (*Plan, error) {
	l, err := p.layout(f.upright())
	if err != nil {
		return nil, err
	}
	return &Plan{l, p, f}, nil
}

// Text returns what takes the place of the template's placeholder. It has one
// placeholder for each tile, which stands for a run of [Plan.TileTokens] of them.
func (p *Plan) Text() string { return p.text }

// Placeholder returns that of the plan's processor.
func (p *Plan) Placeholder() string { return p.processor.Placeholder }

// TileTokens returns the length of each tile's run.
func (p *Plan) TileTokens() int {
	return p.tile.pixels() / (p.processor.TokenSide * p.processor.TokenSide)
}

// TileCount returns the number of tiles.
func (p *Plan) TileCount() int {
	n := p.resizes[len(p.resizes)-1].pixels() / p.tile.pixels()
	if p.overview {
		n++
	}
	return n
}

// Bytes returns the memory of the tiles. The caller counts it for as long as it keeps them.
func (p *Plan) Bytes() int64 { return 3 * int64(p.TileCount()) * int64(p.tile.pixels()) }

// cost returns about how long Tiles takes, and the memory that it needs meanwhile.
func (p *Plan) cost() (time.Duration, int64) {
	const perPixel = 40 * time.Nanosecond
	from := p.file.upright()
	pixels, bytes := from.pixels(), p.file.decodeBytes()
	for _, to := range p.resizes {
		// A resize has its input, its output, and the picture between its two passes.
		pixels, bytes = pixels+to.pixels(), max(bytes, 3*int64(from.pixels()+to.width*from.height+to.pixels()))
		from = to
	}
	return time.Duration(pixels) * perPixel, bytes
}

// Tiles decodes the image, and returns its tiles without their Start. It takes a turn
// of its own, so the caller must not have one.
func (p *Plan) Tiles(ctx context.Context) ([]plugin.Image, error) {
	account := budget.FromContext(ctx)
	duration, bytes := p.cost()
	turn, err := account.Turn(ctx, duration)
	if err != nil {
		return nil, err
	}
	defer turn.End()
	if err := account.Hold(bytes, fmt.Sprintf("the decoding of %d x %d pixels", p.file.width, p.file.height)); err != nil {
		return nil, err
	}
	defer account.Release(bytes)

	r, err := p.file.raster(ctx)
	if err != nil {
		return nil, err
	}
	for _, to := range p.resizes {
		if r, err = r.resize(ctx, p.processor.filter, to); err != nil {
			return nil, err
		}
	}
	if r.size == p.tile {
		return []plugin.Image{p.image(r)}, nil
	}
	var tiles []plugin.Image
	for y := 0; y < r.height; y += p.tile.height {
		for x := 0; x < r.width; x += p.tile.width {
			tiles = append(tiles, p.image(r.crop(x, y, p.tile)))
		}
	}
	if p.overview {
		if r, err = r.resize(ctx, p.processor.filter, p.tile); err != nil {
			return nil, err
		}
		tiles = append(tiles, p.image(r))
	}
	return tiles, nil
}

func (p *Plan) image(r *raster) plugin.Image {
	m := plugin.Image{Len: p.TileTokens(), Width: r.width, Height: r.height, RGB: r.rgb, Mean: p.processor.mean, Std: p.processor.std}
	hash := sha256.New()
	_, _ = fmt.Fprintln(hash, m.Width, m.Height, m.Mean, m.Std) // A hash's Write cannot fail.
	hash.Write(m.RGB)
	hash.Sum(m.Hash[:0])
	return m
}
