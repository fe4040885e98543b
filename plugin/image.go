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
	// RGB holds three bytes for each pixel, row by row. Nobody may change it.
	RGB []byte
	// Mean and Std normalise each channel: the model sees (byte - Mean) / Std.
	Mean, Std [3]float32
}

// End returns the position after the image's last token.
func (i *Image) End() int { return i.Start + i.Len }
