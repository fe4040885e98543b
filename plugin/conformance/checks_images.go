package conformance

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/conformance/internal/reference"
)

// maxImageTokens is the size of the largest image.
const maxImageTokens = 12

func imageChecks() []check {
	checks := []check{
		{name: "images/one", run: func(d *driver) { d.generate(3, d.addSeeing(20, d.image(0, 3, 3, 4))) },
			suspect: "the order or the normalising of pixels, the tower's windows in AttendBidirectional, Write, or M-RoPE's positions in and after an image"},
		{name: "images/chunks", run: imagesInChunks, once: true,
			suspect: "the features of an image that an earlier chunk began, or those of another image or request"},
		{name: "images/resume", run: resumedImages, once: true,
			suspect: "pixels that are dropped once they are encoded, or an image that a request's first chunk begins inside"},
		{name: "images/refusals", run: badImages, once: true, suspect: "an image that is not validated"},
	}
	for i := range checks {
		checks[i].needs, checks[i].settings = plugin.Images, settings{architecture: reference.QwenVL, images: true}
	}
	return checks
}

// image returns a numbered picture of noise, whose width and height are in tokens.
func (d *driver) image(number byte, start, width, height int) plugin.Image {
	side := d.model.Tower.TokenSide()
	image := plugin.Image{
		Start: start, Len: width * height, Width: width * side, Height: height * side, RGB: make([]byte, 3*width*height*side*side),
		Hash: sha256.Sum256(fmt.Append(nil, number, width, height)), Mean: [3]float32{100, 128, 150}, Std: [3]float32{90, 60, 75},
	}
	_, _ = rand.NewChaCha8([32]byte{number}).Read(image.RGB) // It never fails.
	return image
}

// addSeeing adds a request whose n tokens are the same whatever its images.
func (d *driver) addSeeing(n int, images ...plugin.Image) *request {
	r := d.add(d.text(0, n), scored())
	r.images, r.ownModel = images, d.model.Seeing(images...)
	return r
}

func imagesInChunks(d *driver) {
	two, other := d.addSeeing(24, d.image(1, 2, 5, 2), d.image(2, 13, 2, 3)), d.addSeeing(6, d.image(3, 0, 2, 3))
	text := d.solo(d.text(1, 4), greedy(), 1)
	d.step(two.chunk(2), other.chunk(3))
	d.step(text.rest(), two.chunk(3))
	// Only its features tell this step from one that decodes.
	d.step(text.rest(), two.chunk(1))
	d.step(two.chunk(9), other.rest(), text.rest())
	d.generate(3, two, other, text)
}

// resumedImages has an image across the end of the first block.
func resumedImages(d *driver) {
	start := max(d.config.BlockSize-3, 0)
	r := d.addSeeing(start+9, d.image(4, start, 3, 2))
	d.step(r.chunk(start + 2))
	d.preempt(r)
	d.generate(2, r)
	d.preempt(r)
	d.generate(2, r)
	heir := d.adopt(r, 2)
	d.hit(heir, r, 1)
	d.generate(2, heir, r)
}

func badImages(d *driver) {
	first := func(spoil func(*plugin.Image)) func(*plan) { return func(p *plan) { spoil(&p.New[0].Images[0]) } }
	d.refuseEach(d.addSeeing(maxImageTokens+4, d.image(5, 1, 2, 1), d.image(6, maxImageTokens+2, 1, 1)), []spoiler{
		{"an image is a byte short", func(p *plan) { p.Controls.Pixels[0].RGB = p.Controls.Pixels[0].RGB[1:] }},
		{"an image has no pixels", func(p *plan) { p.Controls.Pixels = p.Controls.Pixels[:1] }},
		{"an image has more tokens than squares", first(func(i *plugin.Image) { i.Len++ })},
		{"an image's sides are not whole tokens", first(func(i *plugin.Image) { i.Width, i.Height = 4*i.Width, i.Height/4 })},
		{"an image has more than MaxImagePixels", func(p *plan) {
			p.New[0].Images[0] = d.image(5, 0, maxImageTokens+1, 1)
			p.Controls.Pixels[0] = plugin.Pixels{Hash: p.New[0].Images[0].Hash, RGB: p.New[0].Images[0].RGB}
		}},
		{"an image starts before the prompt", first(func(i *plugin.Image) { i.Start = -1 })},
		{"two images overlap", first(func(i *plugin.Image) { i.Start = maxImageTokens + 1 })},
		{"an image's Std is zero", first(func(i *plugin.Image) { i.Std[1] = 0 })},
		{"an image ends after the prompt", func(p *plan) { p.New[0].Images[1].Start = len(p.New[0].Prompt) }},
	})
}
