package media

import (
	"image"
	"image/color"
)

// raster is a picture with three bytes for each pixel, row by row.
type raster struct {
	size
	rgb []byte
}

func newRaster(s size) *raster { return &raster{s, make([]byte, 3*s.pixels())} }

func (r *raster) row(y int) []byte { return r.rgb[3*r.width*y : 3*r.width*(y+1)] }

// crop returns a copy of the part of size s whose top left corner is at x, y.
func (r *raster) crop(x, y int, s size) *raster {
	part := newRaster(s)
	for i := range s.height {
		copy(part.row(i), r.row(y + i)[3*x:])
	}
	return part
}

// onCanvas returns an animation's frame at its place on a canvas of one colour. The
// frame must fit.
func (r *raster) onCanvas(canvas size, at image.Point, background [3]byte) *raster {
	if r.size == canvas {
		return r
	}
	whole := newRaster(canvas)
	for i := range canvas.pixels() {
		copy(whole.rgb[3*i:], background[:])
	}
	for y := range r.height {
		copy(whole.row(at.Y + y)[3*at.X:], r.row(y))
	}
	return whole
}

var white = [3]byte{255, 255, 255}

// times multiplies two fractions of 255, and rounds.
func times(a, b byte) byte { return byte((uint(a)*uint(b) + 127) / 255) }

// onWhite returns a channel's value over a white background.
func onWhite(value, alpha byte) byte { return 255 - times(255-value, alpha) }

func opaque(c color.Color) [3]byte {
	n, _ := color.NRGBAModel.Convert(c).(color.NRGBA)
	return [3]byte{onWhite(n.R, n.A), onWhite(n.G, n.A), onWhite(n.B, n.A)}
}

// flatten converts what a decoder returned. A sample of 16 bits gives its high byte.
// Luma and chroma are for [fromYCbCr], since their meaning depends on the format.
func flatten(m image.Image) *raster {
	bounds := m.Bounds()
	r := newRaster(size{bounds.Dx(), bounds.Dy()})
	// each calls convert on every pixel of a picture that has step bytes for one.
	each := func(pix []byte, stride, step int, convert func(p []byte) (r, g, b byte)) {
		for y := range r.height {
			from, to := pix[y*stride:], r.row(y)
			for x := range r.width {
				to[3*x], to[3*x+1], to[3*x+2] = convert(from[x*step:])
			}
		}
	}
	grey := func(p []byte) (r, g, b byte) { return p[0], p[0], p[0] }
	switch m := m.(type) {
	case *image.Gray:
		each(m.Pix, m.Stride, 1, grey)
	case *image.Gray16:
		each(m.Pix, m.Stride, 2, grey)
	case *image.RGBA: // The decoders use this type and the next only for opaque pictures.
		each(m.Pix, m.Stride, 4, func(p []byte) (r, g, b byte) { return p[0], p[1], p[2] })
	case *image.RGBA64:
		each(m.Pix, m.Stride, 8, func(p []byte) (r, g, b byte) { return p[0], p[2], p[4] })
	case *image.NRGBA:
		each(m.Pix, m.Stride, 4, func(p []byte) (r, g, b byte) { return onWhite(p[0], p[3]), onWhite(p[1], p[3]), onWhite(p[2], p[3]) })
	case *image.NRGBA64:
		each(m.Pix, m.Stride, 8, func(p []byte) (r, g, b byte) { return onWhite(p[0], p[6]), onWhite(p[2], p[6]), onWhite(p[4], p[6]) })
	case *image.CMYK:
		each(m.Pix, m.Stride, 4, func(p []byte) (r, g, b byte) {
			return times(255-p[0], 255-p[3]), times(255-p[1], 255-p[3]), times(255-p[2], 255-p[3])
		})
	case *image.Paletted:
		var palette [256][3]byte
		for i, c := range m.Palette {
			palette[i] = opaque(c)
		}
		each(m.Pix, m.Stride, 1, func(p []byte) (r, g, b byte) { c := &palette[p[0]]; return c[0], c[1], c[2] })
	default:
		for i := range r.pixels() {
			c := opaque(m.At(bounds.Min.X+i%r.width, bounds.Min.Y+i/r.width))
			copy(r.rgb[3*i:], c[:])
		}
	}
	return r
}

func clamp(v int32) byte { return byte(min(max(v, 0), 255)) }
