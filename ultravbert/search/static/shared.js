export const byId = (id) => document.getElementById(id);

// Children that are strings become text nodes, so nothing a user wrote is ever read as markup.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const address = (path, query = {}) => `api/${path}?${new URLSearchParams(query)}`;
export const pageAddress = ({ id, page }, what, query) => address(`files/${id}/pages/${page}/${what}`, query);
export const baseName = (path) => path.split(/[\\/]/).at(-1);

export async function request(url, options) {
  const response = await fetch(url, options);
  if (!response.ok) {
    const { detail } = await response.json().catch(() => ({ detail: response.statusText }));
    throw new Error(Array.isArray(detail) ? detail[0].msg : detail);
  }
  return response;
}

export const json = async (url, options) => (await request(url, options)).json();

// Runs one task at a time for a status line. A new one cancels the last, whose answer would be stale.
export function latestOnly(status) {
  let running;
  return async (message, task) => {
    running?.abort();
    const { signal } = (running = new AbortController());
    status.className = "";
    status.textContent = message;
    try {
      status.textContent = (await task(signal)) ?? "";
    } catch (error) {
      if (signal.aborted) return;
      status.className = "error";
      status.textContent = error.message;
    }
  };
}

export const view = { status: await json(address("status")), chosen: null };
