package plugin

// Image is a picture that stands in for a run of a prompt's tokens. The host has
// resized it, and cut it into tiles if the model wants them: each is an Image.
type Image struct {
	// Start and Len locate the run. It has a token for each square of
	// [Model.ImageTokenSide] pixels, row by row.
	Start, Len int
	// Hash is equal for two images only if all that follows is.
	Hash [32]byte
	// Width and Height are in pixels.
	Width, Height int
	// RGB holds three bytes for each pixel, row by row. Nobody may change it. No revision
	// carries it here: a worker gets it in [Controls.Pixels], when it is needed.
	RGB []byte
	// Mean and Std normalise each channel: the model sees (byte - Mean) / Std.
	Mean, Std [3]float32
}

// Pixels is the RGB of every [Image] with that Hash.
type Pixels struct {
	Hash [32]byte
	RGB  []byte
}

// End returns the position after the image's last token.
func (i *Image) End() int { return i.Start + i.Len }
