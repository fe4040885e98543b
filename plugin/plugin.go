// Package plugin is the contract between the Belay host and a platform plugin,
// in plain Go. It is the same under every host API revision: shims in packages
// client and server turn it into each revision's wire form and back.
//
// The host owns text, requests, scheduling and KV block ids. A plugin owns the
// device, the weights, the KV memory and sampling. Most vendors do not
// implement [Platform] themselves: they register operators with package worker,
// which supplies it.
package plugin

// Platform is a kind of device.
//
// The server calls every method of a Platform and of its [Worker] from one
// goroutine that is locked to its thread for the life of the process.
type Platform interface {
	// Describe reports what the platform offers on this machine. A missing
	// library or device belongs in [Description.Unavailable].
	Describe() Description

	// Configure checks the settings against the model and the device, and
	// decides every one that was left at zero. It loads no weights.
	// Configuring its own result again changes nothing. It refuses a given
	// value that it cannot meet, unless the value affects only speed.
	Configure(cfg Config) (Setup, error)

	// NewWorker takes the device, with settings that Configure returned.
	NewWorker(cfg Config) (Worker, error)
}

// Worker runs one model on one device. Its methods are called in the order
// listed: the first four until each has succeeded once, then Execute and Sample in
// turns. Close comes once, at any point, and is the only call that follows an error
// other than a refusal. The server enforces all this, so a Worker need not check it.
type Worker interface {
	// LoadModel puts the weights on the device and reports the KV cache's shape. An
	// encoder has no cache, and so no group.
	LoadModel() ([]CacheGroup, error)

	// AvailableMemory returns the bytes that the KV pool may take, which the
	// host divides into blocks. If [Config.KVCacheBytes] decides the size, it
	// returns that, or refuses if so much does not fit. With several cache groups
	// and [Config.NumBlocks], it returns all that there is room for.
	AvailableMemory() (int64, error)

	// InitCache allocates the KV pool and the persistent batch.
	InitCache(cfg CacheConfig) (Limits, error)

	// WarmUp does whatever would otherwise make the first step slow.
	WarmUp() error

	// Execute applies a step and starts the model on it; it need not wait for
	// the device. An error that wraps [ErrRefused] leaves the worker as it was.
	// A step that schedules no token is not followed by Sample. The worker
	// keeps no reference to the step.
	Execute(step *Step) error

	// Sample picks the tokens of the step just executed, within the masks. If
	// it refuses the masks, the step still waits to be sampled. The result is
	// valid until the next call of Execute.
	Sample(masks []Mask) (*Output, error)

	// Close releases the device.
	Close() error
}

// Drafter is a [Worker] that proposes tokens for speculative decoding.
type Drafter interface {
	// TakeDrafts returns proposals for requests of the step just sampled.
	TakeDrafts() ([]Draft, error)
}
