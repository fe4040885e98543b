package device

// Rank is a [Device] that can share a model with others of its kind, for tensor
// parallelism. Each has its own goroutine, and all make the same calls of the
// collectives, in the same order and with tensors of the same shapes.
type Rank interface {
	// NewGroup returns what the ranks need to find each other. One of them calls it.
	NewGroup() (id []byte, err error)

	// Join makes the device one of a group's ranks. All call it at once, before
	// any other work.
	Join(id []byte, place Place) error

	// Place returns what Join was given, or the zero value.
	Place() Place

	// AllReduce enqueues the sum of the ranks' x into every rank's out.
	AllReduce(out, x Tensor)

	// AllGather enqueues, for each row of out, the ranks' rows of x side by side
	// in the order of the ranks. Columns beyond those of out are dropped.
	AllGather(out, x Tensor)

	// Err returns, without waiting, an error that the next Sync is known to
	// return. The other ranks may be stuck behind a collective that it prevented.
	Err() error

	// Abort ends the device's wait, and every later one, with an error. It is
	// called from another goroutine when another rank has failed, and never
	// during Close.
	Abort()
}

// Place is a device's place among those that share a model.
type Place struct {
	// Rank is from 0 to Size-1.
	Rank, Size int
}

// VocabShard says which tokens a [Rank] has the embeddings of.
type VocabShard struct {
	// First is the token of the first row, and Total the vocabulary's size.
	First, Total int
}
