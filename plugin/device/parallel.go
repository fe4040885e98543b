package device

// Rank is a [Device] that can share a model with others of its kind, for tensor
// parallelism. Each rank has its own goroutine. All ranks call the same
// collectives in the same order, with tensors of the same shapes.
type Rank interface {
	// NewGroup returns an id by which the ranks find each other, such as HCCL's
	// root info. It is called on one rank only.
	NewGroup() (id []byte, err error)

	// Join adds the device to the group with that id. It is called on all ranks
	// concurrently, before any other work.
	Join(id []byte, place Place) error

	// Place returns the place that Join was given, or the zero value before Join.
	Place() Place

	// AllReduce enqueues the sum of the ranks' x into every rank's out.
	AllReduce(out, x Tensor)

	// AllGather enqueues a concatenation along the columns: row i of out becomes
	// row i of every rank's x, in rank order. Columns that do not fit in out are
	// padding, and are dropped.
	AllGather(out, x Tensor)

	// Err returns, without waiting, any error that has occurred while enqueueing.
	// The next Sync returns it too. The worker uses it to abort the other ranks,
	// which may be waiting in a collective that this rank never enqueued.
	Err() error

	// Abort makes the current Sync or Read, and every later one, fail. It is
	// called from another goroutine when another rank has failed, and never
	// during Close.
	Abort()
}

// Place is a device's rank, and the number of ranks in its group.
type Place struct {
	// Rank is from 0 to Size-1.
	Rank, Size int
}

// VocabShard locates a [Rank]'s rows of an embedding in the whole vocabulary.
type VocabShard struct {
	// First is the token of the first row, and Total the vocabulary's size.
	First, Total int
}
