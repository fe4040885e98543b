package apitest

const (
	// ImageToken is the placeholder of [Options.WithImages].
	ImageToken = FirstPiece
	// ImageTokenSide is the side of the square that it stands for.
	ImageTokenSide = 28
)

// WithImages returns the options with Qwen's image processor. Their template reads only
// lists of parts, puts brackets round an image, and drops one in a system message.
func (o Options) WithImages() Options {
	o.Script.ImageTokenSide, o.Special = ImageTokenSide, []string{"<|image_pad|>"}
	o.Files = map[string]string{"preprocessor_config.json": `{"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 1}`}
	o.Engine.ChatTemplate = `{% for m in messages %}<|im_start|>{{ m.role }}:{% for part in m.content %}` +
		`{% if part['type'] == 'text' %}{{ part['text'] }}{% elif part['type'] == 'image' and m.role != 'system' %}[<|image_pad|>]{% endif %}` +
		`{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}`
	return o
}
