package openai

import (
	"container/list"
	"sync"
)

const (
	// The store has an eighth as much memory as the open requests, and one response
	// may take a quarter of that.
	storeShare, entryShare = 8, 4
	// storedItemBytes is the memory of an item in a conversation, apart from its JSON.
	storedItemBytes = 32
)

// storedResponse is a finished response. It never changes.
type storedResponse struct {
	response *response
	// items holds the JSON of the whole conversation, which ends in the response's output.
	// A response thus outlives those before it, whose texts it shares but counts again.
	items []string
	bytes int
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

// add stores an entry of at most entryLimit bytes.
func (s *responseStore) add(entry *storedResponse) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.bytes+entry.bytes > s.limit {
		s.forget(s.recent.Back())
	}
	element, output := s.recent.PushFront(entry), entry.response.Output
	s.byID[entry.response.ID], s.bytes = element, s.bytes+entry.bytes
	for i, text := range entry.items[len(entry.items)-len(output):] {
		s.outputs[output[i].id] = storedOutput{text, element}
	}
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
}
