package openai

import (
	"container/list"
	"slices"
	"sync"
)

const (
	// The store has an eighth as much memory as the open requests, and one response
	// may take a quarter of that.
	storeShare, entryShare = 8, 4
	// storedItemBytes is the memory of an item in a conversation, apart from its JSON.
	storedItemBytes = 32
	// linkBytes is the memory of a [link], apart from its items.
	linkBytes = 64
)

// link is a conversation: the items that one response added, after those of the
// response that it went on from. The empty conversation is nil.
type link struct {
	previous *link
	// items holds the JSON of the request's input and then of the response's output.
	items []string
	// bytes is the memory of this link alone, and total that of the whole conversation.
	bytes, total int
	// holders counts the stored responses and the counted links that point here. The
	// store counts the link while there are any, and its lock guards the field.
	holders int
}

func newLink(previous *link, items []string) *link {
	l := &link{previous: previous, items: items, bytes: linkBytes}
	for _, item := range items {
		l.bytes += len(item) + storedItemBytes
	}
	if l.total = l.bytes; previous != nil {
		l.total += previous.total
	}
	return l
}

// all returns the JSON of every item of the conversation, in order.
func (l *link) all() (items []string) {
	for ; l != nil; l = l.previous {
		for _, item := range slices.Backward(l.items) {
			items = append(items, item)
		}
	}
	slices.Reverse(items)
	return items
}

// storedResponse is a finished response. It never changes.
type storedResponse struct {
	response *response
	// bytes is the memory of response.
	bytes int
	// conversation ends in the response's output. It outlives the responses before it.
	conversation *link
}

// responseStore keeps responses in memory, and forgets first the one that has been
// unused for longest. It is safe for concurrent use.
type responseStore struct {
	limit int

	mu      sync.Mutex
	bytes   int
	recent  list.List // of *storedResponse, the last used first
	byID    map[string]*list.Element
	outputs map[string]storedOutput
}

// storedOutput is an item of a response's output.
type storedOutput struct {
	text  string
	owner *list.Element
}

func newResponseStore(requestMemory int64) *responseStore {
	return &responseStore{limit: int(requestMemory / storeShare), byID: map[string]*list.Element{}, outputs: map[string]storedOutput{}}
}

func (s *responseStore) entryLimit() int { return s.limit / entryShare }

// add stores an entry, unless it passes entryLimit with its conversation.
func (s *responseStore) add(entry *storedResponse) (stored bool) {
	if entry.bytes+entry.conversation.total > s.entryLimit() {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	element, output, items := s.recent.PushFront(entry), entry.response.Output, entry.conversation.items
	s.byID[entry.response.ID], s.bytes = element, s.bytes+entry.bytes
	for i, text := range items[len(items)-len(output):] {
		s.outputs[output[i].id] = storedOutput{text, element}
	}
	// Earlier links count again if they were forgotten while the response was made.
	for l := entry.conversation; l != nil; l = l.previous {
		if l.holders++; l.holders > 1 {
			break
		}
		s.bytes += l.bytes
	}
	for s.bytes > s.limit {
		s.forget(s.recent.Back())
	}
	return true
}

// get returns a response, or nil.
func (s *responseStore) get(id string) *storedResponse {
	s.mu.Lock()
	defer s.mu.Unlock()
	element := s.byID[id]
	if element == nil {
		return nil
	}
	s.recent.MoveToFront(element)
	return element.Value.(*storedResponse)
}

// output returns the JSON of an item of any response's output.
func (s *responseStore) output(id string) (text string, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	item, found := s.outputs[id]
	if found {
		s.recent.MoveToFront(item.owner)
	}
	return item.text, found
}

func (s *responseStore) remove(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if element := s.byID[id]; element != nil {
		s.forget(element)
	}
}

func (s *responseStore) forget(element *list.Element) {
	entry := s.recent.Remove(element).(*storedResponse)
	s.bytes -= entry.bytes
	delete(s.byID, entry.response.ID)
	for _, item := range entry.response.Output {
		delete(s.outputs, item.id)
	}
	for l := entry.conversation; l != nil; l = l.previous {
		if l.holders--; l.holders > 0 {
			break
		}
		s.bytes -= l.bytes
	}
}
