package media

import (
	"bytes"
	"context"
	"image"
	"image/color"
	"image/gif"
	"slices"
)

func readGIF(data []byte) (header, error) {
	config, err := gif.DecodeConfig(bytes.NewReader(data))
	canvas := size{config.Width, config.Height}
	// The first frame may be smaller than the canvas, and is then copied onto it.
	return header{size: canvas, scratch: 4, decode: func(ctx context.Context) (*raster, error) {
		frame, err := gif.Decode(interruptible(ctx, data))
		if err != nil {
			return nil, err
		}
		return flatten(frame).onCanvas(canvas, frame.Bounds().Min, gifBackground(frame)), nil
	}}, err
}

// gifBackground returns what Pillow puts round a frame: the transparent colour if there
// is one, and otherwise the palette's first.
func gifBackground(frame image.Image) [3]byte {
	palette, _ := frame.ColorModel().(color.Palette)
	if len(palette) == 0 || slices.Contains(palette, color.Color(color.RGBA{})) {
		return white
	}
	return opaque(palette[0])
}
