package kvcache

const none = -1

// lru orders blocks by when they were released. It is linked through the blocks
// themselves, so that a prefix hit can take one from the middle.
type lru struct{ oldest, newest int32 }

func (l *lru) push(blocks []block, id int32) {
	blocks[id].prev, blocks[id].next = l.newest, none
	if l.newest == none {
		l.oldest = id
	} else {
		blocks[l.newest].next = id
	}
	l.newest = id
}

func (l *lru) pushOldest(blocks []block, id int32) {
	blocks[id].prev, blocks[id].next = none, l.oldest
	if l.oldest == none {
		l.newest = id
	} else {
		blocks[l.oldest].prev = id
	}
	l.oldest = id
}

func (l *lru) remove(blocks []block, id int32) {
	prev, next := blocks[id].prev, blocks[id].next
	if prev == none {
		l.oldest = next
	} else {
		blocks[prev].next = next
	}
	if next == none {
		l.newest = prev
	} else {
		blocks[next].prev = prev
	}
}
