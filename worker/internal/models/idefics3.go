package models

import (
	"cmp"

	"github.com/belay-engine/belay/worker/nn"
)

type idefics3VisionConfig struct {
	encoderConfig
	ImageSize int `json:"image_size"`
	PatchSize int `json:"patch_size"`
}

// idefics3 is Idefics3 and SmolVLM: a Llama with a tower like SigLIP's, which takes an
// image tile by tile.
func idefics3(m *nn.Model, file configFile) error {
	m.Alias("model", "model.text_model")
	m.Alias("vision_model", "model.vision_model")
	m.Alias("connector", "model.connector")
	text, c := file.text(), llamaConfig{decoderConfig: decoderDefaults()}
	if err := cmp.Or(text.require(settings{"model_type": "llama"}), text.read(&c)); err != nil {
		return err
	}
	if !m.TakesImages() {
		m.Skip("vision_model")
		m.Skip("connector")
	} else if err := idefics3Tower(m, file, c.HiddenSize); err != nil {
		return err
	}
	return llama(m, text)
}

func idefics3Tower(m *nn.Model, file configFile, outputs int) error {
	outer := struct {
		Merge int `json:"scale_factor"`
	}{2}
	c := idefics3VisionConfig{ImageSize: 224, PatchSize: 32}
	c.encoderConfig = encoderConfig{HiddenSize: 1152, MLPSize: 3072, Layers: 12, Heads: 16, NormEps: 1e-6, Activation: "gelu_pytorch_tanh"}
	if err := cmp.Or(
		nn.ReadConfig(file, &outer), file.readVision(&c, settings{"num_channels": 3}),
		checkSize("scale_factor", outer.Merge, maxSide), checkSize("patch_size", c.PatchSize, maxSide), checkSize("image_size", c.ImageSize, maxCount),
	); err != nil {
		return err
	}
	attn := nn.Bidirectional{Heads: c.Heads, QKV: []string{"q_proj", "k_proj", "v_proj"}, Out: "out_proj"}
	mlp := nn.GELUMLP{Up: "mlp.fc1", Down: "mlp.fc2", Size: c.MLPSize, Approximate: c.approximate}

	m.Tower(nn.Vision{Patch: c.PatchSize, Merge: outer.Merge}, func(t nn.Scope) []*nn.Value {
		v := t.In("vision_model")
		x := v.Patches("embeddings.patch_embedding", c.HiddenSize, true)
		x = x.Add(v.PatchPositions("embeddings.position_embedding", c.ImageSize/c.PatchSize, c.HiddenSize, false))
		for _, l := range v.Layers("encoder.layers", c.Layers) {
			x = x.Add(l.Bidirectional("self_attn", l.LayerNorm("layer_norm1", x, c.NormEps), attn))
			x = x.Add(l.GELUMLP(l.LayerNorm("layer_norm2", x, c.NormEps), mlp))
		}
		return []*nn.Value{t.Linear("connector.modality_projection.proj", v.LayerNorm("post_layernorm", x, c.NormEps).Merge(), outputs)}
	})
	return nil
}
