package media

import "image"

// chroma says how a format's own library interpolates subsampled chroma. Go's image
// package repeats samples instead, which is tens of levels off at a coloured edge.
type chroma struct {
	// across and down are the pixels that one sample covers.
	across, down int
	// smooth weighs the nearer sample 3 to 1 against the farther, on each axis that is
	// halved. Otherwise samples are repeated.
	smooth bool
	// rounding is added before the division by 16, by the parity of the row and the column.
	rounding [2][2]int32
}

// fromYCbCr brings the chroma to full size, and has convert make each row's RGB.
func fromYCbCr(m *image.YCbCr, c chroma, convert func(rgb, y, cb, cr []byte)) *raster {
	r := newRaster(size{m.Rect.Dx(), m.Rect.Dy()})
	samples := size{ceilDiv(r.width, c.across), ceilDiv(r.height, c.down)}
	cb, cr, mixed := make([]byte, r.width), make([]byte, r.width), make([]int32, samples.width)
	for y := range r.height {
		near, far := c.neighbours(y, c.down, samples.height)
		c.upsample(cb, mixed, m.Cb[near*m.CStride:], m.Cb[far*m.CStride:], c.rounding[y&1])
		c.upsample(cr, mixed, m.Cr[near*m.CStride:], m.Cr[far*m.CStride:], c.rounding[y&1])
		convert(r.row(y), m.Y[y*m.YStride:][:r.width], cb, cr)
	}
	return r
}

// neighbours returns the two samples between which a pixel lies on an axis.
func (c *chroma) neighbours(pixel, ratio, samples int) (near, far int) {
	if c.smooth && ratio == 2 {
		return pixel >> 1, min(max(pixel>>1+2*(pixel&1)-1, 0), samples-1)
	}
	near = pixel >> (ratio >> 1) // The ratio is 1, 2 or 4.
	return near, near
}

func (c *chroma) upsample(row []byte, mixed []int32, nearRow, farRow []byte, rounding [2]int32) {
	for i := range mixed {
		mixed[i] = 3*int32(nearRow[i]) + int32(farRow[i])
	}
	for x := range row {
		near, far := c.neighbours(x, c.across, len(mixed))
		row[x] = byte((3*mixed[near] + mixed[far] + rounding[x&1]) >> 4)
	}
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }
