package grammar

import (
	"container/list"
	"sync"
)

// entryOverhead covers an entry's list element, its map slot and its value's header.
const entryOverhead = 256

// cache keeps the grammars and masks that were used last, within a limit in bytes.
type cache struct {
	mu          sync.Mutex
	limit, used int64
	entries     map[string]*list.Element
	recent      list.List
}

type entry struct {
	key   string
	value any
	bytes int64
}

func newCache(limit int64) *cache {
	return &cache{limit: limit, entries: map[string]*list.Element{}}
}

// get returns the value of key, or nil.
func (c *cache) get(key []byte) any {
	c.mu.Lock()
	defer c.mu.Unlock()
	e, ok := c.entries[string(key)]
	if !ok {
		return nil
	}
	c.recent.MoveToFront(e)
	return e.Value.(*entry).value
}

func (c *cache) put(key []byte, value any, bytes int64) {
	added := &entry{string(key), value, bytes + int64(len(key)) + entryOverhead}
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, ok := c.entries[added.key]; ok || added.bytes > c.limit {
		return
	}
	c.entries[added.key] = c.recent.PushFront(added)
	for c.used += added.bytes; c.used > c.limit; {
		oldest := c.recent.Remove(c.recent.Back()).(*entry)
		delete(c.entries, oldest.key)
		c.used -= oldest.bytes
	}
}
