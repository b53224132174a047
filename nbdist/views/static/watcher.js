/* Asks the kernel for a new picture of the fleet while one of its dashboards is in sight. */
export default {
  initialize({ model }) {
    const boards = () => [
      ...document.querySelectorAll(`[data-nbdist-watch="${model.get("mark") || "none"}"]`),
    ];
    const inSight = (board) => {
      const box = board.getBoundingClientRect();
      return box.height > 0 && box.bottom > 0 && box.top < innerHeight;
    };
    let asked = 0;
    model.on("msg:custom", (html) => {
      asked = 0;
      for (const board of boards()) {
        if (!getSelection().containsNode(board, true) || getSelection().isCollapsed) {
          board.innerHTML = html;
        }
      }
    });
    /* One question at a time, since a busy kernel would only queue them. */
    const timer = setInterval(() => {
      if (document.hidden || Date.now() - asked < 60000 || !boards().some(inSight)) return;
      asked = Date.now();
      model.send("look");
    }, 1000);
    return () => clearInterval(timer);
  },
};
