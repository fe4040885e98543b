package device

// Requantizer is a [Device] whose models need not all be quantized alike, as when a
// drafter is a smaller copy of its target.
type Requantizer interface {
	// UseScheme replaces [plugin.Config.Quantization] for the layers that are made from now
	// on. The platform has accepted the scheme in Configure.
	UseScheme(scheme string)
}
